from types import SimpleNamespace

import torch

from hsgdet.model.network.appearance import AppearanceHead
from hsgdet.model.training import appearance

WIDTHS = [512, 128, 112, 320]
NUISANCE_WIDTH = 8


def test_fitted_head_ignores_directions_that_augmentation_changes(monkeypatch):
    def draw_two_views(*_):
        features = torch.randn(400, sum(WIDTHS))
        views = [features.clone(), features.clone()]
        for view in views:
            view[:, 512 - NUISANCE_WIDTH : 512] = 10 * torch.randn(400, NUISANCE_WIDTH)
        return [list(view.split(WIDTHS, dim=1)) for view in views]

    def compute_mean_cosine():
        first, second = map(head, draw_two_views())
        return (first * second).sum(dim=1).mean()

    monkeypatch.setattr(appearance, "_embed_two_views", draw_two_views)
    head = AppearanceHead(WIDTHS)
    assert compute_mean_cosine() < 0.5
    appearance.fit_appearance_head(
        SimpleNamespace(appearance_head=head, eval=lambda: None), None, 5
    )
    assert compute_mean_cosine() > 0.9
