"""A client for the review routes."""

from tests.support.catalog import CatalogHarness


class ReviewHarness(CatalogHarness):
    def review(self, detection, **body):
        response = self.client.put(f"/detections/{detection['id']}/review", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def undo(self, detection):
        assert self.client.delete(f"/detections/{detection['id']}/review").status_code == 204

    def add_object(self, image_id, label, box):
        return self.post_json("/detections", image_id=image_id, label=label, box=box)

    def list_by_position(self, **options):
        return sorted(self.list_detections(**options), key=lambda d: (d["box"][1], d["box"][0]))

    def list_objects(self, **options):
        """Return each label and box, after checking them against the stored counts."""
        detections = self.list_by_position(**options)
        labels = [detection["label"] for detection in detections]
        assert self.count_labels(**options) == {label: labels.count(label) for label in labels}
        return [(detection["label"], detection["box"]) for detection in detections]

    def list_reviews(self):
        return self.query("/collections/site/reviews")["detections"]
