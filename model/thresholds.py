"""The thresholds that depend on a model's weights, and are stored with them.

A threshold that `config.json` omits has its default, so earlier model directories load unchanged.
None of them is part of the fingerprint. An `appearance` is a cosine between the network's
appearance embeddings, a `clip` a cosine between centred CLIP embeddings, and a `sum` the two added.
A `shortfall` is the result of `ClassNamer.compute_shortfall`.
"""

from pydantic import BaseModel, Field


class SelectionThresholds(BaseModel, frozen=True):
    """For choosing the predictions that become sightings."""

    min_score: float = 0.3
    weak_confidence: float = 0.8
    """A known prediction whose score is under this fraction of its objectness may be novel."""
    similar_appearance: float = 0.7
    """Over this, two objects in one image count toward the same quota."""
    settled_appearance: float = 0.7
    """Over this against a prototype of a large class, an object is only sampled."""


class ClusteringThresholds(BaseModel, frozen=True):
    """For deduplicating sightings, joining them to prototypes and clustering the rest."""

    same_object_appearance: float = 0.8
    """Over this, two sightings' crops are compared as possible copies."""
    min_join_appearance: float = 0.8
    """A sighting can join a prototype only over this."""
    certain_join_appearance: float = 0.95
    """Over this, a sighting always joins its nearest prototype."""
    member_shortfall: float = 0.03
    """Under this, a class's word fits a sighting's semantic embedding."""
    spacing_fraction: float = 0.94
    """A sighting joins over this fraction of the cosine to the class's next prototype."""
    loose_margin: float = 0.2
    """Subtracted from `cluster_similarity` for a loose cluster."""
    salient_score: float = 0.45
    """A novel cluster whose mean score reaches this has a higher priority for CLIP."""
    reference_appearance: float = 0.8
    """Over this, a cluster can take the class of a prototype that CLIP named, without CLIP."""


class NamingThresholds(BaseModel, frozen=True):
    """For naming a cluster. The cosines are between centred CLIP image and text embeddings."""

    mean_weight: float = 1
    """Each word's cosine gains this multiple of its dot product with the model's `image_mean`."""
    logit_scale: float = 50
    min_name_probability: float = 0.45
    min_hyponym_probability: float = 0.6
    min_category_probability: float = 0.7
    min_name_cosine: float = 0.25
    confident_name_cosine: float = 0.3
    hyponym_margin: float = 0.06
    broad_cosine: float = 0.17
    broad_hyponym_cosine: float = 0.35
    """Over `confident_name_cosine` by the offset that `mean_weight` gives to kinds of building."""
    no_class_probability: float = 0.5
    parent_prior: float = 1.5
    outlier_cosine: float = 0.3
    outlier_median_fraction: float = 0.7
    outlier_margin: float = 0.08
    min_site_metres: float = 50
    """A cluster whose median object is shorter cannot be named after a site."""
    min_site_side: float = 128
    """Replaces `min_site_metres` where the resolution is unknown, in the network's pixels."""


class LargeNamingThresholds(NamingThresholds, frozen=True):
    """For ViT-L/14. Its image embeddings are not centred, so its cosines are lower."""

    logit_scale: float = 100
    min_name_cosine: float = 0.14
    confident_name_cosine: float = 0.16
    hyponym_margin: float = 0.04
    broad_cosine: float = 0.12
    broad_hyponym_cosine: float = 0.22


class DiscoveryThresholds(BaseModel, frozen=True):
    """For assigning clusters to classes, and for merging duplicate classes."""

    candidate_appearance: float = 0.4
    """A cluster is compared only with classes that have a prototype over this."""
    rejected_appearance: float = 0.7
    """Over this, a rejected class absorbs a cluster."""
    decided_appearance: float = 0.8
    """Over this, any other class with a user decision absorbs a cluster."""
    unnamed_appearance: float = 0.75
    """An unnamed cluster over this against any prototype makes no class."""
    ambiguous_sum: float = 1.15
    """A cluster over this against another class needs a confident name to make a class."""
    same_class_clip: float = 0.75
    """Over this, a cluster joins a class whether or not their names agree."""
    agreeing_sum: float = 1.25
    """Over this, a cluster joins a class whose name agrees with its own."""
    narrower_sum: float = 1.4
    """Replaces `agreeing_sum` for a cluster whose name is more specific than the class's."""
    synonym_shortfall: float = 0.04
    """Under this, a class's word also fits a cluster or class that has another name."""
    plausible_shortfall: float = 0.08
    """Under this, a class's word fits an unnamed cluster or class, or a minor class."""

    merge_unnamed_sum: float = 1.5
    """Over this, an unnamed class is merged into another."""
    merge_named_sum: float = 1.7
    """Over this, a named class is merged into another named one."""
    minor_support_ratio: float = 0.25
    """A class is minor if its support is at most this fraction of the other class's."""

    cloud_brightness: float = 170
    """A cloud's darkest channel is over this, on a scale of 0 to 255."""
    cloud_chroma: float = 12
    """A cloud's channels differ by less than this."""
    cloud_edge_width: float = 2.7
    """A cloud's sharpest edge is wider than this many pixels."""
    cloud_shortfall: float = 0.14
    """On a cloud, the shortfall of the word "cloud" is under this."""


class MatchingThresholds(BaseModel, frozen=True):
    """For matching predictions with the classes that were added while serving."""

    min_objectness: float = 0.05
    full_objectness: float = 0.7
    """Pseudo-labelled objects have soft targets, so their objectness rarely exceeds this."""
    tentative_margin: float = 0.2
    synonym_cosine: float = 0.6
    competitor_weight: float = 0.5
    confident_text_margin: float = 0.1
    full_text_margin: float = 0.3
    subclass_appearance_margin: float = 0.1
    """Added to `cluster_similarity`, since the objects of one trained class are all similar."""
    trained_word_penalty: float = 0.12


class Thresholds(BaseModel, frozen=True):
    """`hsgdet calibrate` fits the five scalars. Their defaults are those of formats 1 and 2."""

    unknown_threshold: float = Field(0.4, gt=0, lt=1)
    """τ_unk: a query is unknown if class score / (class score + unknown score) is at most this."""
    known_logit_offset: float = 0
    """Added to each class score's logit, so that the default `min_score` gives the best F1."""
    unknown_growth: float = Field(1.1, gt=0)
    """Scales an unknown object's box, since dataset labels are looser than teacher boxes."""
    hauf_weight: float = Field(1, ge=0, le=1)
    """The weight of HAUF x objectness in a geometric mean with the plain unknown score."""
    unknown_gain: float = Field(1, gt=0)
    """Scales that mean before a tanh limits it to 1."""
    selection: SelectionThresholds = SelectionThresholds()
    clustering: ClusteringThresholds = ClusteringThresholds()
    naming: NamingThresholds = NamingThresholds()
    large_naming: LargeNamingThresholds = LargeNamingThresholds()
    discovery: DiscoveryThresholds = DiscoveryThresholds()
    matching: MatchingThresholds = MatchingThresholds()
