"""The package `transformer`, against direct implementations of its definitions."""

import ast
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from fixtures.models import requires_torch

from hiersql.models.sequential import transformer
from hiersql.models.sequential.transformer import network
from hiersql.models.sequential.transformer.batches import build_batches, pack_windows
from hiersql.models.sequential.transformer.config import TrainingConfig
from hiersql.models.sequential.transformer.histories import Histories, Segments

TITLE_COUNT = 12
FACTOR_COUNT = 8


def generate_baskets(seed, row_count=20):
    """Return a list of steps per row, in which titles repeat. Some rows are empty."""
    rng = np.random.default_rng(seed)
    return [
        [rng.choice(TITLE_COUNT, rng.integers(1, 4), replace=False).tolist() for _ in range(rng.integers(12))]
        for _ in range(row_count)
    ]


def to_histories(rows):
    steps = [step for row in rows for step in row]
    row_starts = np.cumsum([0, *map(len, rows)])
    return Histories(row_starts[:-1], row_starts[1:], np.cumsum([0, *map(len, steps)]), np.concatenate(steps))


def make_weights(layer_count, max_length):
    layers = network.initialize_layers(FACTOR_COUNT, layer_count, np.random.default_rng(0))
    return layers | {"distance_biases": network.compute_distance_biases(2, max_length)}


def encode_reference(weights, title_vectors, steps):
    """Return the output at the last of `steps`, computed one token and one head at a time, in float64."""

    def normalize(vector):
        return vector / np.sqrt(np.mean(vector**2))

    head_biases = weights["distance_biases"]
    states = [normalize(title_vectors[step].sum(axis=0, dtype=float)) for step in steps]
    for layer in range(len(weights["query"])):
        queries, keys, values = (
            [np.split(normalize(state) @ weights[name][layer], len(head_biases)) for state in states]
            for name in ("query", "key", "value")
        )
        for token, query in enumerate(queries):
            heads = []
            for head, biases in enumerate(head_biases):
                logits = [
                    query[head] @ keys[other][head] / len(query[head]) ** 0.5 + biases[token - other]
                    for other in range(token + 1)
                ]
                heads.append(np.average([value[head] for value in values[: token + 1]], 0, np.exp(logits)))
            state = states[token] + np.concatenate(heads) @ weights["attention_output"][layer]
            hidden = np.maximum(normalize(state) @ weights["hidden"][layer], 0)
            states[token] = state + hidden @ weights["hidden_output"][layer]
    return states[-1] / np.linalg.norm(states[-1])


def test_package_imports_only_numpy_and_torch_and_parses_as_python_3_12():
    imported = set()
    for path in Path(transformer.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 12))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy", "torch"}


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=requires_torch)])
@pytest.mark.parametrize("layer_count", [1, 2])
def test_encode_histories_matches_reference(library, layer_count):
    operations = network.Operations()
    if library == "torch":
        from hiersql.models.sequential.transformer.torch_operations import TorchOperations

        operations = TorchOperations("cpu")
    rows, weights = generate_baskets(0), make_weights(layer_count, 5)
    title_vectors = np.random.default_rng(1).standard_normal((TITLE_COUNT, FACTOR_COUNT), np.float32)
    converted = {name: operations.from_numpy(value) for name, value in weights.items()}
    actual = network.encode_histories(
        operations, converted, operations.from_numpy(title_vectors), to_histories(rows)
    )
    expected = [
        encode_reference(weights, title_vectors, row[-5:]) if row else [0] * FACTOR_COUNT for row in rows
    ]
    assert [] in rows
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_encode_histories_row_is_independent_of_its_batch():
    rows, weights = [row for row in generate_baskets(1, 60) if row], make_weights(2, 5)
    title_vectors = np.random.default_rng(1).standard_normal((TITLE_COUNT, FACTOR_COUNT), np.float32)

    def encode(rows):
        return network.encode_histories(network.Operations(), weights, title_vectors, to_histories(rows))

    np.testing.assert_array_equal(encode(rows), np.vstack([encode([row]) for row in rows]))


def test_pack_windows_fills_rows_without_overlap():
    lengths = np.random.default_rng(0).geometric(0.15, 2000).clip(max=32)
    rows, columns = pack_windows(lengths, 32)
    use_counts = np.zeros((rows.max() + 1, 32), int)
    for row, column, length in zip(rows, columns, lengths, strict=True):
        use_counts[row, column : column + length] += 1
    assert use_counts.max() == 1
    assert use_counts.sum() == lengths.sum() > 0.98 * use_counts.size


def test_compute_recency_weights_are_inverse_to_distance_from_last_step():
    weights = to_histories([[[0], [1, 2], [3]], [], [[4]]]).compute_recency_weights()
    mean_over_steps = (1 / 3 + 1 / 2 + 1 + 1) / 4
    assert weights * mean_over_steps == pytest.approx([1 / 3, 1 / 2, 1 / 2, 1, 1])


def test_build_batches_has_each_transition_once():
    rows = generate_baskets(2)
    histories = to_histories(rows)
    batches = build_batches(histories, np.ones(len(histories.titles)), 4, 16, np.random.default_rng(0))
    actual = Counter()
    for entries in np.split(np.arange(len(batches.entry_titles)), batches.entry_starts[1:-1]):
        slots, titles = batches.entry_slots[entries], batches.entry_titles[entries]
        is_input, is_target = batches.entry_is_input[entries], batches.entry_positions[entries] > 0
        for slot, title in zip(slots[is_target], titles[is_target], strict=True):
            actual[frozenset(titles[is_input & (slots == slot - 1)]), title] += 1
    expected = Counter(
        (frozenset(row[index]), title)
        for row in rows
        for index in range(len(row) - 1)
        for title in row[index + 1]
    )
    assert len(batches.token_steps) > 3
    assert actual == expected


@requires_torch
def test_negative_sampler_frequencies_match_probabilities():
    import torch

    from hiersql.models.sequential.transformer.negatives import NegativeSampler
    from hiersql.models.sequential.transformer.torch_operations import TorchOperations

    torch.manual_seed(0)
    # The square roots are 100, 0, 4, 2, 1 and 1. The first is always drawn, and the others share two draws.
    sampler = NegativeSampler(TorchOperations("cpu"), np.array([10_000, 0, 16, 4, 1, 1]), 3)
    expected = [1, 0, 1, 0.5, 0.25, 0.25]
    np.testing.assert_allclose(sampler.probabilities, expected)
    sampler.shuffle()
    samples = [set(sampler.sample_titles().tolist()) for _ in range(1000)]
    assert {len(sample) for sample in samples} == {3}
    np.testing.assert_allclose(
        [np.mean([title in sample for sample in samples]) for title in range(6)], expected, atol=0.05
    )


@requires_torch
@pytest.mark.parametrize("recommend_seen", [False, True])
def test_loss_with_all_titles_sampled_matches_full_softmax(recommend_seen):
    import torch

    from hiersql.models.sequential.transformer.loss import TARGET_WEIGHTS
    from hiersql.models.sequential.transformer.training import Trainer

    rows = generate_baskets(3)
    histories = to_histories(rows)
    segments = Segments(np.arange(TITLE_COUNT)[:, None] % 3, np.ones((TITLE_COUNT, 1), np.float32))
    config = TrainingConfig(
        FACTOR_COUNT, max_length=16, dropout=0, batch_size=32, recommend_seen=recommend_seen
    )
    trainer = Trainer(histories, segments, config, np.random.default_rng(0), "cpu")
    trainer.load_batches(histories)
    weights, title_vectors = trainer.export_network()
    sums = trainer.average["titles"].numpy() + trainer.average["segments"].numpy()[np.arange(TITLE_COUNT) % 3]
    np.testing.assert_allclose(title_vectors, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-6)

    expected = 0
    for row in rows:
        for stop in range(1, len(row)):
            odds = np.exp(
                title_vectors @ encode_reference(weights, title_vectors, row[:stop]) / config.temperature
            )
            excluded = row[stop] if recommend_seen else np.concatenate(row[: stop + 1])
            negative_odds = np.delete(odds, excluded).sum()
            for index, weight in zip(range(stop, len(row)), TARGET_WEIGHTS, strict=False):
                targets = set(row[index]) - set(() if recommend_seen else np.concatenate(row[:index]))
                entropies = [-np.log(odds[title] / (odds[title] + negative_odds)) for title in targets]
                expected += weight * sum(entropies) / len(row[index]) ** 0.5
    # As on a GPU, every batch gets one entry count, which exceeds its own.
    losses = [
        trainer.loss.compute(trainer.average, torch.tensor([index]), 200)
        for index in range(trainer.batch_count)
    ]
    assert sum(losses).item() * 32 == pytest.approx(expected, rel=1e-4)


def create_trainer(device):
    from hiersql.models.sequential.transformer.training import Trainer

    histories = to_histories(generate_baskets(3))
    segments = Segments(np.arange(TITLE_COUNT)[:, None] % 3, np.ones((TITLE_COUNT, 1), np.float32))
    trainer = Trainer(
        histories, segments, TrainingConfig(FACTOR_COUNT, dropout=0), np.random.default_rng(0), device
    )
    trainer.load_batches(histories)
    return trainer


@requires_torch
def test_loss_in_bfloat16_is_close_to_float32():
    import torch

    trainer, gradients = create_trainer("cpu"), []
    for uses_bfloat16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, uses_bfloat16):
            loss = trainer.loss.compute(trainer.weights, torch.tensor([0]), 400)
        gradients.append(torch.autograd.grad(loss, trainer.weights["titles"])[0])
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


@requires_torch
@pytest.mark.costly
def test_loss_reads_no_value_on_host():
    """A CUDA graph cannot capture such a read. A tensor on the device `meta` has no values, so a read raises."""
    import torch

    trainer = create_trainer("meta")
    loss = trainer.loss.compute(trainer.weights, torch.tensor([0], device="meta"), 400)
    gradients = torch.autograd.grad(loss, list(trainer.weights.values()))
    assert [gradient.shape for gradient in gradients] == [value.shape for value in trainer.weights.values()]


@requires_torch
def test_split_validation_holds_out_last_steps_and_keeps_two():
    from hiersql.models.sequential.transformer.validation import split_validation

    rows = [[[0], [1]], [[2], [3], [4]], [[5], [6], [5]], [[title] for title in range(20)]]
    histories = to_histories(rows)
    train, validation = split_validation(
        histories, histories.mark_first_occurrences(), False, np.random.default_rng(0)
    )
    assert train.lengths.tolist() == [2, 2, 2, 18]
    assert validation.titles.tolist() == [4, 18, 19]
    assert validation.histories.lengths.tolist() == [2, 18, 19]
