import toolkit as tk


def test_plain_functions_make_an_objective():
    objective = tk.Objective(lambda model, batch: model(batch), collate=sorted)
    assert objective(str, objective.collate([2, 1])) == "[1, 2]"


def test_examples_are_stacked_by_default():
    assert tk.Objective().collate([{"x": 1}, {"x": 2}])["x"].tolist() == [1, 2]


def test_length_counts_real_tokens_or_else_one():
    examples = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, {"x": [1, 2]}, (1, 2)]
    assert [tk.Objective().length(example) for example in examples] == [3, 2, 1, 1]
