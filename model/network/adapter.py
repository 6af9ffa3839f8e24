"""The adapter's network, and the detector that runs it beside the base network."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from hsgdet.model.adapter.weights import NON_CLASS_ROW_COUNT, OBJECTNESS_ROW, Adapter
from hsgdet.model.embeddings import APPEARANCE_WIDTH
from hsgdet.model.errors import ModelError
from hsgdet.model.network.geometry import compute_pairwise_iou, gather_rows
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.network.proposals import DenseHead, DenseOutput, select_cells
from hsgdet.model.network.pyramid import Pyramid
from hsgdet.model.network.rectangles import decode_rectangles

_DISABLED_LOGIT = -30.0
_MAX_CLASS_COUNT = 64
MAX_EXEMPLAR_COUNT = 256
_KERNEL_COSINES = (0.75, 0.95)
_OVERRIDE_MARGIN = 1.0
_MIN_OVERRIDE_LOGIT = -0.6
_VOTER_COUNT = 400
_VOTING_IOU = 0.45


class AdapterNetwork(nn.Module):
    """Copies of the pyramid and the dense head, which read the base encoder's maps.

    Attributes:
        trained_channels: for each of the base network's classes, its channel here, or -1.
        appearance_weights: for each channel, the weights and the bias of a linear function of a
            detection's appearance embedding, which is added to its logit.
        exemplars: rows of an appearance embedding, a channel and a weight. The weight times
            `compute_exemplar_kernel` is added to the logit of that channel's detections.
    """

    def __init__(self, pyramid: Pyramid, dense_head: DenseHead) -> None:
        super().__init__()
        self.pyramid = pyramid
        self.dense_head = dense_head
        # Float parameters of fixed shape are stored, and replaced in an export, as any weight is.
        channels = torch.arange(dense_head.predict.out_channels - NON_CLASS_ROW_COUNT).float()
        self.trained_channels = nn.Parameter(channels, requires_grad=False)
        weights = torch.zeros(_MAX_CLASS_COUNT, APPEARANCE_WIDTH + 1)
        self.appearance_weights = nn.Parameter(weights, requires_grad=False)
        exemplars = torch.zeros(MAX_EXEMPLAR_COUNT, APPEARANCE_WIDTH + 2)
        self.exemplars = nn.Parameter(exemplars, requires_grad=False)

    @classmethod
    def from_base(cls, network: HSGDet, class_count: int) -> "AdapterNetwork":
        """Each class logit starts from the objectness row. Batch norms are in evaluation mode."""
        adapter = cls(copy.deepcopy(network.pyramid), copy.deepcopy(network.dense_head))
        adapter.select_channels([-1] * class_count)
        return adapter.eval()

    @classmethod
    def from_adapter(cls, network: HSGDet, adapter: Adapter) -> "AdapterNetwork":
        """The result has its batch norms folded. Raises ModelError if the shapes differ."""
        loaded = cls.from_base(network, len(adapter.class_ids)).fold_batch_norms()
        try:
            loaded.load_state_dict({k: torch.tensor(v) for k, v in adapter.load_tensors().items()})
        except RuntimeError as error:
            raise ModelError("the adapter's keys or shapes do not match the model") from error
        return loaded

    def forward(self, maps: list[Tensor]) -> DenseOutput:
        return self.dense_head(self.pyramid(maps))

    def compute_appearance_terms(self, embeddings: Tensor, channels: Tensor) -> Tensor:
        """From (batch, n, 256) appearance embeddings and (batch, n) channels to logits."""
        inputs = functional.pad(embeddings, (0, 1), value=1)
        linear = (inputs * self.appearance_weights[channels]).sum(dim=-1)
        # The batch's own copy keeps an export from folding `exemplars` into constants.
        exemplars = self.exemplars + 0 * linear[:, :1, None]
        kernel = compute_exemplar_kernel(embeddings @ exemplars[..., :-2].transpose(1, 2))
        is_same_channel = channels[..., None].float() == exemplars[:, None, :, -2]
        return linear + (kernel * is_same_channel * exemplars[:, None, :, -1]).sum(dim=-1)

    def select_channels(self, channels: Sequence[int]) -> None:
        """Keep the class logits of those indices, in that order. -1 copies the objectness logit."""
        predict = self.dense_head.predict
        assert predict.bias is not None
        rows = [
            *range(NON_CLASS_ROW_COUNT),
            *(NON_CLASS_ROW_COUNT + channel for channel in channels),
        ]
        predict.weight = nn.Parameter(predict.weight.detach()[rows])
        predict.bias = nn.Parameter(predict.bias.detach()[rows])
        predict.out_channels = len(rows)
        # Index -1 selects the row of zeros that the padding appends.
        weights = functional.pad(self.appearance_weights, (0, 0, 0, 1))[list(channels)]
        self.appearance_weights.data[: len(channels)] = weights
        new_channels = {channel: index for index, channel in enumerate(channels) if channel >= 0}
        for column in (self.trained_channels.data, self.exemplars.data[:, -2]):
            column.copy_(torch.tensor([new_channels.get(old, -1) for old in column.tolist()]))

    def get_class_parameters(self) -> tuple[Tensor, Tensor]:
        """Return writable views of the class logits' weights and biases, a row for each class."""
        predict = self.dense_head.predict
        assert predict.bias is not None
        rows = slice(NON_CLASS_ROW_COUNT, None)
        return predict.weight.detach()[rows], predict.bias.detach()[rows]

    def fold_batch_norms(self) -> "AdapterNetwork":
        """Return a copy in which each batch norm is part of the convolution before it."""
        folded = copy.deepcopy(self).eval()
        for block in [module for module in folded.modules() if isinstance(module, nn.Sequential)]:
            convolution, norm, _ = block
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                block[0], block[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
        return folded

    def to_adapter(self, class_ids: Sequence[int], served_fraction: float = 1) -> Adapter:
        """Serialise with objectness disabled, so that cells are ranked by class score alone."""
        state = self.fold_batch_norms().state_dict()
        state["dense_head.predict.weight"][OBJECTNESS_ROW] = 0
        state["dense_head.predict.bias"][OBJECTNESS_ROW] = _DISABLED_LOGIT
        tensors = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        return Adapter.from_tensors(tensors, class_ids, served_fraction)


class AdaptedDetector(nn.Module):
    """Runs the encoder once for both networks. The base network's outputs do not change."""

    def __init__(self, base: HSGDet, adapter: AdapterNetwork) -> None:
        super().__init__()
        self.base = base
        self.adapter = adapter

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return `ALL_OUTPUTS`, then `ADAPTER_OUTPUTS`."""
        base, config = self.base, self.base.config
        output = base.compute_outputs(pixels, config.queries, floor=config.proposal_floor)
        adapted = self.compute_adapter_outputs(output.maps, output.pyramid, output.dense)
        return *base.select_inference_outputs(output), *adapted

    def compute_adapter_outputs(
        self, maps: list[Tensor], base_pyramid: list[Tensor], base_dense: DenseOutput
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return `ADAPTER_OUTPUTS`: polygons, scores, channels and embeddings.

        The base decoder embeds every box. Where a trained class keeps the base network's proposal,
        it also corrects the box and the logit, as it does for the base network.
        """
        base, config = self.base, self.base.config
        dense, is_base_cell = self._merge_base_proposals(self.adapter(maps), base_dense)
        cells, is_kept = select_cells(
            dense, config.queries, config.proposal_floor, prune=base.prune_queries
        )
        proposals = base_dense._replace(boxes=dense.boxes, shapes=dense.shapes)
        decoded = base.decode_proposals(maps, base_pyramid, proposals, cells, is_kept)
        final, is_base = decoded.layers[-1], gather_rows(is_base_cell.float(), cells) > 0
        logits, channels = gather_rows(dense.class_logits, cells).max(dim=-1)
        rectangles = decode_rectangles(
            torch.where(is_base, final.boxes, _vote_boxes(dense, decoded.start_boxes, channels)),
            torch.where(is_base, final.shapes, gather_rows(dense.shapes, cells)),
        )
        is_class = channels[..., None].float() == self.adapter.trained_channels
        refined = (final.class_logits * is_class.float()).sum(dim=-1)
        # The base network gives an object its best class only, so another class's lead counts too.
        refined = 2 * refined - final.class_logits.amax(dim=-1)
        logits = torch.where(is_base[..., 0], refined, logits)
        embeddings = base.compute_embeddings(decoded)
        appearance = embeddings[..., -APPEARANCE_WIDTH:]
        scores = (
            logits + self.adapter.compute_appearance_terms(appearance, channels)
        ).sigmoid() * is_kept
        return rectangles.compute_corners(), scores, channels, embeddings

    def _merge_base_proposals(
        self, own: DenseOutput, base: DenseOutput
    ) -> tuple[DenseOutput, Tensor]:
        """A trained class keeps the base network's cells, but for those that it clearly missed.

        Fine-tuning on a few images cannot preserve a class, so the adapter only adds to it.
        Also returns a (batch, cells, 1) mask of the cells whose best class is the base network's.
        """
        indices = torch.ones_like(own.class_logits[:, :1]).cumsum(dim=-1) - 1
        # (batch, channels, base classes)
        is_class = (indices.transpose(1, 2) == self.adapter.trained_channels).float()
        base_logits = (base.class_logits @ is_class.transpose(1, 2)).float()
        min_logits = (base_logits + _OVERRIDE_MARGIN).clamp(min=_MIN_OVERRIDE_LOGIT)
        is_base = (own.class_logits < min_logits) & (is_class.sum(dim=-1)[:, None] > 0)
        class_logits = torch.where(is_base, base_logits, own.class_logits)
        best_logits, channels = class_logits.max(dim=-1, keepdim=True)
        is_base = is_base.float().gather(2, channels) > 0

        def compute_peak_factors(dense: DenseOutput) -> Tensor:
            return dense.ranks / dense.logits.amax(dim=-1).sigmoid().clamp(min=1e-6)

        factors = torch.where(
            is_base[..., 0], compute_peak_factors(base), compute_peak_factors(own)
        )
        merged = DenseOutput(
            torch.where(is_base, base.boxes, own.boxes),
            torch.cat([best_logits, class_logits], dim=-1),
            torch.where(is_base, base.shapes, own.shapes),
            factors * best_logits[..., 0].sigmoid(),
        )
        return merged, is_base


def compute_exemplar_kernel(cosines: Tensor) -> Tensor:
    """1 for the same object in another slice, and near 0 for other objects of its class."""
    low, high = _KERNEL_COSINES
    return ((cosines.float() - low) / (high - low)).clamp(0, 1) ** 3


def _vote_boxes(dense: DenseOutput, boxes: Tensor, channels: Tensor) -> Tensor:
    """Average each of (batch, n, 4) `boxes` with the overlapping boxes of high-scoring cells."""
    logits, cell_channels = dense.class_logits.max(dim=-1)
    # A small input has fewer cells than that. The padding has no weight.
    scores, cells = functional.pad(logits.sigmoid(), (_VOTER_COUNT, 0)).topk(_VOTER_COUNT, dim=1)
    cells = (cells - _VOTER_COUNT).clamp(min=0)
    voters = gather_rows(dense.boxes, cells)
    is_voter = compute_pairwise_iou(boxes, voters) > _VOTING_IOU
    is_voter = is_voter & (channels[..., None] == cell_channels.gather(1, cells)[:, None])
    weights = is_voter * scores[:, None].square()
    # Not a matrix product, which a GPU would compute in half precision.
    totals = [(weights * voters[:, None, :, index]).sum(dim=-1) for index in range(4)]
    own_weight = 1e-3  # keeps a box that has no voter
    return (torch.stack(totals, dim=-1) + own_weight * boxes) / (
        weights.sum(dim=-1, keepdim=True) + own_weight
    )
