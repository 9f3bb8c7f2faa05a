"""Fine-tune a vision-language model on conversations with images, or on a table of image, question and answer.

    accelerate launch recipes/vlm.py --data questions.csv --max-image-size 512
    accelerate launch recipes/vlm.py --data chats.jsonl --model google/gemma-3-4b-it --lora-rank 16

Add --preview to see the examples as the model will. Running the same command again resumes.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import toolkit as tk

IMAGE = "<image>"  # This marks an image's place in a message's text.
IMAGE_NAMES = "images", "image", "img", "image_path", "image_paths", "file_name"


@dataclass(kw_only=True)
class Settings(tk.ReplySettings):
    UNUSED = ("text_column", "as_chat")

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    output_dir: str = "runs/vlm"
    batch_size: int = 16
    max_length: int | None = 4096  # One image can take over 1,000 tokens.
    eval_every: int = 100
    eval_limit: int | None = 256
    save_every: int = 100
    image_column: str | None = tk.setting(None, "Column of images, or of lists of them. Default: detected.")
    max_image_size: int | None = tk.setting(
        None, "Limit images to N by N pixels, for fewer tokens. Default: the model's.", kind="identity", at_least=1
    )
    pixel_range: tuple[float, float] | None = tk.setting(
        None, "Values of black and white in images of more than 8 bits, such as 0 4095.", kind="identity"
    )
    train_vision: bool = tk.setting(False, "Train the vision tower too.", kind="identity")

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 2e-4 if self.lora_rank else 2e-5, "epochs": 1}


if __name__ == "__main__":
    tk.check_command(Settings)  # This answers --help and reports a mistake at once, before the slow imports below.

import torch
from torch import Tensor


def loss(cross_entropy: Tensor, is_target: Tensor) -> tk.Loss:
    """Return each example's summed loss and its number of targets. A target is a token of a reply.

    Both arguments are [batch, length]. The run divides once, by the number of targets in the whole batch.
    """
    return tk.Loss(sums=(cross_entropy * is_target).sum(1), counts=is_target.sum(1))


def main(settings: Settings, model: Any = None, processor: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "image_text", model, processor)
        settings, processor = base.settings, base.processor
        if settings.max_image_size:
            limit_image_size(processor.image_processor, settings.max_image_size)
        encoder = ImageChatEncoder(processor, settings)
        train, valid = job.load_examples(encoder)  # --preview ends here.

        model = base.load(job.accelerator, stop_ids=encoder.stop_ids)
        tk.stop_generation_at(model, encoder.stop_ids)
        if not settings.eval_only:
            choose_what_trains(model, settings)
        objective = ImageReplies(processor, encoder.stop_ids, settings)

        # --predict and --eval-only end here.
        run = job.start(model, train, objective, valid=valid, tokenizer=processor)
        for batch in run:
            run.step(batch)
            if run.every(settings.eval_every):
                run.evaluate()
            if run.every(settings.save_every):
                run.save()
        if run.finished:
            run.export(merge=settings.merge_adapter)
            with job.accelerator.autocast():
                run.log_samples(objective.samples(model, next(iter(valid.values())), settings.samples))
    return job.results


def limit_image_size(image_processor: Any, side: int) -> None:
    """Set the limit in the processor, which would otherwise enlarge a small image again. The export keeps it."""
    size = image_processor.size
    if not size or not size.longest_edge:
        raise tk.ToolkitError("This model's processor has no image size to limit. Leave out --max-image-size.")
    size.longest_edge = side**2 if hasattr(image_processor, "merge_size") else side  # Qwen-VL's "edges" are areas.
    if size.shortest_edge:
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)


def choose_what_trains(model: Any, settings: Settings) -> None:
    tower = model.get_encoder("image")
    name = next(name for name, part in model.named_modules() if part is tower).rpartition(".")[2]
    trains = any(weight.requires_grad for weight in tower.parameters())
    if settings.train_vision:
        if not trains:
            raise tk.ToolkitError(f"--train-vision has nothing to train. LoRA needs --lora-targets all-linear {name}.")
        return
    if model.get_decoder() in tower.modules():  # `get_encoder` returns the whole model if it finds no tower.
        raise tk.ToolkitError("Cannot find the vision tower. Add --train-vision, and name the tower in --freeze.")
    if settings.lora_targets and trains:
        raise tk.ToolkitError(f"--lora-targets reaches the vision tower. Add --train-vision, or the target '!{name}'.")
    tower.requires_grad_(False)


class ImageChatEncoder(tk.ReplyEncoder):
    """Makes examples whose `input_ids` have each image's tokens, and whose `images` are the files to read later."""

    file_parts = ("images",)
    settings: Settings

    def __init__(self, processor: Any, settings: Settings) -> None:
        processor.tokenizer.chat_template = processor.chat_template
        super().__init__(processor.tokenizer, settings)
        self.processor = processor
        probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}]
        if not processor.chat_template or processor.image_token not in processor.apply_chat_template(probe):
            raise tk.ToolkitError("The model has no chat template that shows images. Give one with --chat-template.")
        if "cross_attention_mask" in processor.model_input_names:
            raise tk.ToolkitError("This model sees images through cross-attention, which vlm.py does not support.")

    def detect(self, columns: Any) -> Mapping[str, str | None]:
        return self.with_images(columns, super().detect(columns))

    def detect_input(self, columns: Any) -> Mapping[str, str | None]:
        return self.with_images(columns, super().detect_input(columns))

    def with_images(self, columns: Any, found: Mapping[str, str | None]) -> Mapping[str, str | None]:
        images = columns.find("--image-column", self.settings.image_column, *IMAGE_NAMES)
        if images is None:  # A first record that has no image may lack the column.
            names = columns.all_names()
            images = next((name for name in IMAGE_NAMES if name in names), "images")
        if "text" in found or images in found.values():
            raise columns.unclear("there are no messages and no questions about the images", "--prompt-column")
        return {**found, "images": images}

    def survey(self, rows: Iterable[Any]) -> dict[str, bool]:
        has_images = False

        def watched() -> Iterator[Any]:
            nonlocal has_images
            for row in rows:
                has_images |= bool(self.file_cells(row))
                yield row

        facts = super().survey(watched())
        if not has_images:
            raise tk.ToolkitError("No row has an image. Name their column with --image-column, or use finetune.py.")
        return facts

    def encode(self, row: Any, tell: Any) -> Iterator[tk.Encoded]:
        for example, prompt, _ in super().encode(row, tell):
            # An example is cut only after a token of a reply, so each image is either whole or gone.
            count = example["input_ids"].count(self.processor.image_token_id)
            kept = [image for image in example["images"] if image["tokens_so_far"] <= count]
            # Questions about the same images are held out together. A flat list of strings would count as text.
            digests = sorted({image["digest"] for image in example["images"]})
            yield tk.Encoded(example | {"images": kept}, [digests] if digests else prompt)

    def encode_input(self, row: Any, tell: Any) -> dict[str, Any] | None:
        example = super().encode_input(row, tell)
        return example and example | {"images": self.files(row)}

    def tokenize_chat(self, row: Any, prompt: list[Any], reply: list[Any], tell: Any, expand: Any = str) -> list[Any]:
        if row.get("videos") or row.get("audios"):
            raise row.error("the row has videos or audio, and only images are read. Remove the row.")
        files = self.files(row)
        messages = with_placeholders(row, prompt + reply, len(files))
        texts = self.texts_of(row, files) if files else []
        token = self.processor.image_token

        def with_image_tokens(text: str) -> str:
            first, *rest = expand(text).split(token)
            if len(rest) > len(texts):
                raise row.error(f"the text has {token}, which the model takes for an image. Remove it.")
            return first + "".join(image + after for image, after in zip(texts, rest, strict=False))

        counts = accumulate(text.count(token) for text in texts)
        images = [file | {"tokens_so_far": count} for file, count in zip(files, counts, strict=True)]
        found = super().tokenize_chat(row, messages[: len(prompt)], messages[len(prompt) :], tell, with_image_tokens)
        return [{**tokens, "images": images} for tokens in found]

    def tokenize_text(self, row: Any, prompt: str, reply: list[Any]) -> Any:
        raise row.error("the prompt is already rendered, or begins the reply. Give whole messages.")

    def texts_of(self, row: Any, files: list[dict[str, str]]) -> list[str]:
        """Return each image's tokens as text. The files are decoded whole, so that a broken one is found now."""
        try:
            sizes = tuple(tk.read_image(file, self.settings.pixel_range, strict=True).size for file in files)
            return image_tokens(self.processor, sizes, self.settings.max_image_size)
        except (OSError, ValueError, tk.ToolkitError) as error:
            names = " or ".join(file["name"] for file in files)
            raise row.error(f"cannot use {names}: {str(error).rstrip('.')}. Fix or remove the row.") from error

    def show(self, example: Mapping[str, Any]) -> str:
        return f"{shortened(super().show(example))}\nImages: {', '.join(names_of(example)) or 'none'}"


def with_placeholders(row: Any, messages: list[Any], count: int) -> list[Any]:
    """Return messages that mark a place for each of `count` images. If none is marked, the images come first."""
    asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
    marked = [message["content"].count(IMAGE) for message in messages]
    if any(found and place not in asked for place, found in enumerate(marked)):
        raise row.error("an image is in a message that is not the user's. Move it to one that is.")
    if asked and not any(marked):
        first = messages[asked[0]]
        return [*messages[: asked[0]], first | {"content": IMAGE * count + first["content"]}, *messages[asked[0] + 1 :]]
    if sum(marked) != count:
        raise row.error(f"the messages have places for {sum(marked)} images, but the row has {count}. Fix the row.")
    return messages


@lru_cache(4096)
def image_tokens(processor: Any, sizes: tuple[tuple[int, int], ...], _limit: int | None) -> list[str]:
    """Return what the processor puts in place of each of a row's images. That depends on the sizes alone.

    The images are processed together, because LLaVA-OneVision cuts an image into tiles only if it is alone.
    """
    from PIL import Image  # Pillow is optional, and `read_image` has said how to install it.

    separator = processor.tokenizer.eos_token
    text = separator.join([processor.image_token] * len(sizes))
    made = processor(text=[text], images=[[Image.new("RGB", size) for size in sizes]], add_special_tokens=False)
    return processor.tokenizer.decode(made["input_ids"][0], clean_up_tokenization_spaces=False).split(separator)


class ImageReplies(tk.Replies):
    """`tk.Replies` that also gives the model the examples' images, in training and in generation."""

    def __init__(self, processor: Any, stop_ids: list[int], settings: Settings) -> None:
        scoring = settings.max_new_tokens, settings.metric, settings.answer_pattern
        super().__init__(processor.tokenizer, stop_ids, *scoring, loss=loss)
        self.processor = processor
        self.pixel_range = settings.pixel_range

    def images_in(self, example: Any) -> list[Any]:
        """Return the example's images. The report shows them too."""
        return [tk.read_image(file, self.pixel_range) for file in example["images"]]

    def model_inputs(self, examples: list[Any], input_ids: Tensor) -> dict[str, Tensor]:
        images = [self.images_in(example) for example in examples if example["images"]]
        # The ids are ready, so the processor gets only the placeholders, and its own ids are left out.
        texts = [self.processor.image_token * len(own) for own in images] or [self.tokenizer.eos_token]
        made = self.processor(text=texts, images=images or None, padding=True, return_tensors="pt")
        inputs = {name: value for name, value in made.items() if name not in ("input_ids", "attention_mask")}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:  # These mark the images' tokens.
            inputs[name] = torch.tensor(self.processor.create_mm_token_type_ids(input_ids.tolist()))
        return inputs

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = super().describe(example, prediction)
        return {"images": names_of(example)} | line | {"prompt": shortened(line["prompt"])}

    def samples(self, model: Any, data: Any, count: int) -> list[dict[str, Any]]:
        return [line | {"prompt": shortened(line["prompt"])} for line in super().samples(model, data, count)]


def names_of(example: Mapping[str, Any]) -> list[str]:
    return [image["name"] for image in example["images"]]


def shortened(text: str) -> str:
    """Write a run of one token as `<image>*64`."""
    return re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}*{run[0].count(run[1])}", text)


if __name__ == "__main__":
    tk.run_command(main, Settings)
