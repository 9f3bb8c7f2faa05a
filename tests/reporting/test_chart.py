import random
from xml.etree import ElementTree

import numpy as np
import pytest

from toolkit.reporting.chart import Curve, Curves, chart


@pytest.mark.parametrize("seed", range(6))
def test_a_point_is_drawn_where_the_axes_labels_put_it(seed):
    draw, is_log = random.Random(seed), seed % 2
    scale, first = 10 ** draw.uniform(-8, 8), draw.choice([1, 5000])
    values = [scale * (1000**n if is_log else draw.uniform(-1, 2)) for n in range(3)]
    points = list(zip(range(first, first + 300, 100), values, strict=True))
    drawing = ElementTree.fromstring(
        chart("", [Curve("", points, "red")], [first, first + 200], may_be_log=bool(is_log))
    )
    drawn = np.array([pair.split(",") for pair in drawing.find("polyline").get("points").split()], float)
    for axis, anchor, offset, warp in ((0, "middle", 0, float), (1, "end", 4, np.log if is_log else float)):
        texts = [text for text in drawing.iter("text") if text.get("text-anchor") == anchor and "step" not in text.text]
        labels = [warp(float(text.text.replace(",", ""))) for text in texts]
        line = np.polyfit(labels, [float(text.get("xy"[axis])) - offset for text in texts], 1)
        assert drawn[:, axis] == pytest.approx(np.polyval(line, [warp(point[axis]) for point in points]), abs=0.5)


def test_a_long_curve_keeps_its_spikes_and_its_ends():
    points = [(step, {31_337: 9.0, 77_001: -9.0}.get(step, step % 7 / 7)) for step in range(100_000)]
    curves = Curves()
    for step, loss in points:
        curves.add({"step": step, "loss": loss})
    kept = curves.points("loss")
    assert len(kept) < 1000
    assert len(curves["loss"]) < 10_000
    assert np.diff([step for step, _ in kept]).max() < 1000  # the early steps are not thinned more than the late ones
    assert {points[0], points[31_337], points[77_001], points[-1]} <= set(kept)
