"""The trained part of the semantic graph, and Deformable Hierarchical Graph Attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsgdet.model.embeddings import CLIP_WIDTH
from hsgdet.model.taxonomy import Taxonomy

MASKED_LOGIT = -1e4


class SemanticGraph(nn.Module):
    """Nodes hold a centred CLIP text embedding t_v and a learned key e_v.

    A query's *options* are the nodes, followed by one "other" for each branch.
    """

    text: Tensor
    siblings: Tensor
    on_path: Tensor
    is_branch: Tensor
    leaves: Tensor
    other_options: Tensor
    """For each node, the "other" among its siblings."""

    def __init__(self, taxonomy: Taxonomy, width: int, top_k: int) -> None:
        super().__init__()
        self.node_count = len(taxonomy.names)
        self.top_k = min(top_k, self.node_count)
        self.register_buffer("text", torch.zeros(self.node_count, CLIP_WIDTH))
        self.keys = nn.Parameter(torch.randn(self.node_count, width) * 0.02)
        self.others = nn.Parameter(torch.randn(len(taxonomy.branches), width))
        self.from_text = nn.Linear(CLIP_WIDTH, width, bias=False)
        nn.init.normal_(self.from_text.weight, std=0.3)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(12.0)))

        parents = [-1 if parent is None else parent for parent in taxonomy.parents]
        parent_of_option = torch.tensor(parents + taxonomy.branches)
        on_path = torch.eye(len(parent_of_option))
        for option, parent in enumerate(parents + taxonomy.branches):
            on_path[taxonomy.get_node_path(parent) if parent >= 0 else [], option] = 1
        is_branch = torch.tensor([node in taxonomy.branches for node in range(self.node_count)])
        siblings = parent_of_option[:, None] == parent_of_option
        self.register_buffer("siblings", siblings.float(), persistent=False)
        self.register_buffer("on_path", on_path, persistent=False)
        self.register_buffer("is_branch", is_branch, persistent=False)
        others = [self.node_count + taxonomy.branches.index(max(parent, 0)) for parent in parents]
        self.register_buffer("other_options", torch.tensor(others), persistent=False)
        self.register_buffer("leaves", torch.tensor(taxonomy.leaves), persistent=False)

    def compute_option_logits(self, enriched: Tensor) -> Tensor:
        """Eq. 6's logits, as cosines under a learned temperature: (batch, n, options)."""
        options = functional.normalize(torch.cat([self.from_text(self.text), self.others]), dim=-1)
        cosines = functional.normalize(enriched, dim=-1) @ options.T
        return cosines.float() * self.log_temperature.exp().clamp(max=30)

    def compute_query_update(self, enriched: Tensor, masked: Tensor | None) -> Tensor:
        """Eq. 4-7: the text of the top-K nodes, weighted, to add to each query."""
        relevance = enriched @ self.keys.T  # Eq. 4
        if masked is not None:
            relevance = relevance + masked * MASKED_LOGIT
        sampled = relevance >= relevance.topk(self.top_k, dim=-1).values[..., -1:]  # Eq. 5
        # Top-K is not differentiable, so relevance is added to the logits to train the keys.
        logits = self.compute_option_logits(enriched)[..., : self.node_count] + relevance
        weights = torch.where(sampled, logits, MASKED_LOGIT).softmax(dim=-1)  # Eq. 6
        return weights @ self.from_text(self.text)  # Eq. 7

    def compute_log_confidence(self, logits: Tensor, masked: Tensor | None = None) -> Tensor:
        """A softmax among siblings, multiplied along the path from the root to each option."""
        if masked is not None:
            logits = logits + functional.pad(masked, (0, len(self.others))) * MASKED_LOGIT
        with torch.autocast(logits.device.type, enabled=False):
            return (logits - (logits.exp() @ self.siblings).log()) @ self.on_path

    def get_parent_text(self, confidence: Tensor) -> Tensor:
        """Eq. 8, modified: the text embedding of the deepest branch with confidence over 0.5."""
        depth = self.on_path[:, : self.node_count].sum(dim=0)
        return self.text[(((confidence > 0.5) & self.is_branch) * depth).argmax(dim=-1)]
