"""The builtin CBOW trainer, alone and against gensim in a separate interpreter."""

import os
import subprocess

import numpy as np
import pytest

from hiersql.models.sequential import cbow

TOPIC_COUNT, TOPIC_SIZE = 40, 25
OPTIONS = {
    "factors": 16,
    "context": 5,
    "negatives": 5,
    "epochs": 5,
    "learning_rates": (0.05, 0.0001),
    "subsampling_threshold": 0.001,
    "seed": 0,
}
GENSIM_PROGRAM = """
import ast, runpy, sys
import numpy as np

module_path, corpus_path, output_path, configs = sys.argv[1:]
train_vectors, steps = runpy.run_path(module_path)["train_vectors"], []
corpus = np.load(corpus_path).values()
vectors = [train_vectors(*corpus, **config, advance=steps.append) for config in ast.literal_eval(configs)]
np.savez(output_path, vectors=vectors, steps=steps)
"""


def make_corpus(sentences):
    tokens = np.concatenate(sentences)
    return tokens, np.cumsum([0, *map(len, sentences)]), np.bincount(tokens)


@pytest.fixture(scope="module")
def topic_corpus():
    """Token t is in topic t // TOPIC_SIZE. A sentence has one topic, with Zipf frequencies, and 50% noise."""
    rng = np.random.default_rng(0)
    shape = (4000, 12)
    topics = np.where(
        rng.random(shape) < 0.5,
        rng.integers(TOPIC_COUNT, size=shape),
        rng.integers(TOPIC_COUNT, size=(shape[0], 1)),
    )
    weights = 1 / np.arange(1, TOPIC_SIZE + 1)
    return make_corpus(topics * TOPIC_SIZE + rng.choice(TOPIC_SIZE, shape, p=weights / weights.sum()))


def train_builtin(corpus, advance=lambda amount: None, **options):
    return cbow.train_vectors(*corpus, **OPTIONS | options, advance=advance)


def train_gensim(directory, corpus, configs):
    """Return the vectors of each config, and the arguments of all calls of `advance`."""
    python = os.environ.get("HIERSQL_GENSIM_PYTHON")
    assert python, "Set HIERSQL_GENSIM_PYTHON to an interpreter that has gensim, or run `make test-gensim`."
    corpus_path, output_path = directory / "corpus.npz", directory / "output.npz"
    np.savez(corpus_path, *corpus)
    module_path = cbow.__file__.replace("cbow.py", "cbow_gensim.py")
    arguments = module_path, corpus_path, output_path, repr([OPTIONS | config for config in configs])
    subprocess.run([python, "-I", "-c", GENSIM_PROGRAM, *arguments], check=True)
    with np.load(output_path) as output:
        return output["vectors"], output["steps"]


def compute_neighbor_precision(vectors):
    """Return the share of each token's 10 nearest neighbours that are in its topic. Chance gives 0.024."""
    centered = vectors - vectors.mean(axis=0)
    centered /= np.linalg.norm(centered, axis=1, keepdims=True)
    neighbors = np.argsort(-centered @ centered.T, axis=1)[:, 1:11]
    return (neighbors // TOPIC_SIZE == np.arange(len(vectors))[:, None] // TOPIC_SIZE).mean()


def test_train_vectors_topic_corpus_neighbors_share_topic(topic_corpus):
    assert compute_neighbor_precision(train_builtin(topic_corpus, epochs=15)) > 0.6


def test_train_vectors_two_token_sentence_matches_manual_gradient_steps():
    corpus = make_corpus([[0, 1]])
    options = {"factors": 3, "negatives": 0, "subsampling_threshold": 1}
    inputs = train_builtin(corpus, epochs=0, **options).astype(np.float64)
    outputs = np.zeros_like(inputs)
    for center, rate in zip([0, 1] * 3, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], strict=True):
        hidden = inputs[1 - center].copy()
        step = rate / (1 + np.exp(hidden @ outputs[center]))
        inputs[1 - center] += step * outputs[center]
        outputs[center] += step * hidden
    actual = train_builtin(corpus, epochs=3, learning_rates=(0.9, 0.3), **options)
    np.testing.assert_allclose(actual, inputs, rtol=1e-5)


def test_train_vectors_single_token_sentences_keep_initial_vectors():
    corpus = make_corpus([[token] for token in range(5)] * 20)
    actual = train_builtin(corpus, subsampling_threshold=1)
    np.testing.assert_array_equal(actual, train_builtin(corpus, epochs=0))


def test_train_vectors_zero_count_token_is_skipped():
    tokens, offsets, counts = make_corpus([[0, 1, 2, 3], [1], [3, 1, 0]] * 20)
    counts[1] = 0
    expected = train_builtin(make_corpus([[0, 1, 2], [2, 0]] * 20), subsampling_threshold=1)
    np.testing.assert_array_equal(train_builtin((tokens, offsets, counts), subsampling_threshold=1), expected)


def test_train_vectors_other_seed_gives_other_vectors(topic_corpus):
    assert not np.allclose(*(train_builtin(topic_corpus, epochs=1, seed=seed) for seed in (0, 1)))


def test_train_vectors_small_chunks_give_same_vectors_and_more_progress_steps(topic_corpus, monkeypatch):
    expected = train_builtin(topic_corpus, epochs=2)
    steps = []
    monkeypatch.setattr(cbow, "_CHUNK_ELEMENTS", 100_000)
    np.testing.assert_array_equal(train_builtin(topic_corpus, steps.append, epochs=2), expected)
    assert len(steps) > 100
    assert sum(steps) == pytest.approx(2)


def test_train_vectors_largest_context_stays_finite():
    corpus = make_corpus([np.random.default_rng(0).integers(3, size=3000)])
    assert np.isfinite(train_builtin(corpus, context=1000, negatives=100, subsampling_threshold=1)).all()


def test_compute_keep_probabilities_frequent_tokens_are_subsampled():
    actual = cbow.compute_keep_probabilities(np.array([640, 250, 100, 10]), 0.01)
    np.testing.assert_allclose(actual, [1 / 8 + 1 / 64, 1 / 5 + 1 / 25, 0.416228, 1], rtol=1e-5)


def test_draw_index_frequencies_match_weights():
    weights = np.array([1.0, 30, 9, 40, 20])
    rng_state = np.array([1], np.uint64)
    table = cbow.build_alias_table(weights)
    indices = [cbow.draw_index(table, rng_state) for _ in range(20_000)]
    np.testing.assert_allclose(np.bincount(indices) / 20_000, weights / 100, atol=0.01)


@pytest.mark.gensim
@pytest.mark.parametrize("options", [{}, {"factors": 64, "context": 10}, {"epochs": 15, "negatives": 2}])
def test_train_vectors_neighbor_precision_is_within_3_percent_of_gensim(topic_corpus, tmp_path, options):
    configs = [options | {"seed": seed} for seed in range(3)]
    gensim_vectors, _ = train_gensim(tmp_path, topic_corpus, configs)
    expected = np.mean([compute_neighbor_precision(vectors) for vectors in gensim_vectors])
    actual = np.mean(
        [compute_neighbor_precision(train_builtin(topic_corpus, **config)) for config in configs]
    )
    # Near chance or near 1, the comparison would not detect a worse trainer.
    assert 0.2 < expected < 0.95
    assert actual >= 0.97 * expected


@pytest.mark.gensim
def test_gensim_train_vectors_same_seed_gives_same_vectors_and_step_per_epoch(topic_corpus, tmp_path):
    vectors, steps = train_gensim(tmp_path, topic_corpus, [{"epochs": 2}] * 2)
    np.testing.assert_array_equal(*vectors)
    assert steps.tolist() == [1] * 4


@pytest.mark.gensim
def test_gensim_train_vectors_long_sentence_is_trained_to_its_end(tmp_path):
    tokens, offsets, counts = make_corpus([[0, 1] * 6000 + [2, 3, 4] * 100])
    counts[2] = 0
    configs = [{"epochs": epochs, "subsampling_threshold": 0} for epochs in (1, 2)]
    vectors, _ = train_gensim(tmp_path, (tokens, offsets, counts), configs)
    # A token that gensim ignored would keep its initial vector in both.
    assert (vectors[0] != vectors[1]).any(axis=1).tolist() == [True] * 4
