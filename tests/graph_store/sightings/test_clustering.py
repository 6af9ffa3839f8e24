import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hsgdet.graph_store.sightings.clustering import NeighbourIndex
from hsgdet.model.embeddings import l2_normalize


def build_index(vectors):
    index = NeighbourIndex(vectors.shape[1])
    index.add(range(len(vectors)), l2_normalize(vectors).astype("f"))
    return index


def build_circle_index(*degrees):
    return build_index(np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1))


def test_clique_requires_pairwise_similarity():
    # Each is within 45.6° (cosine 0.7) of the first, but the two ends are 80° apart.
    assert build_circle_index(0, -40, -38, 38, 40).find_clique(0, 5, 5, 0.7) == []


def test_clique_requires_min_size():
    assert build_circle_index(0, 1, 2, 3, 90).find_clique(0, 5, 8, 0.7) == []


def test_clique_is_found_when_nearest_neighbour_is_outlier():
    assert sorted(build_circle_index(0, -20, 30, 32, 34, 36).find_clique(0, 5, 8, 0.7)) == [
        0,
        2,
        3,
        4,
        5,
    ]


@given(seed=st.integers(0, 10**6), size=st.integers(2, 6))
def test_clique_members_are_distinct_and_pairwise_similar(seed, size):
    rng = np.random.default_rng(seed)
    vectors = l2_normalize(
        np.vstack([1 + rng.normal(0, 0.1, (size, 6)), 1 + rng.normal(0, 1, (20, 6))])
    )
    members = build_index(vectors).find_clique(0, size, 8, 0.7)
    assert members[0] == 0
    assert size <= len(set(members)) == len(members) <= 8
    assert (vectors[members] @ vectors[members].T).min() > 0.699


def test_partitioned_index_finds_cliques_and_removes_ids():
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(2000, 64))
    index = build_index(centroids.repeat(5, axis=0) + rng.normal(0, 0.2, (10_000, 64)))
    cliques = [
        sorted(index.find_clique(5 * cluster_index, 5, 8, 0.7)) for cluster_index in range(200)
    ]
    assert sum(ids == list(range(5 * i, 5 * i + 5)) for i, ids in enumerate(cliques)) >= 190
    index.remove([1, 123_456])
    assert (len(index), index.find_clique(0, 5, 8, 0.7)) == (9999, [])
