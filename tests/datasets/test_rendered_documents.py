"""Synthetic documents and blank pages."""

import random

from PIL import Image

from groundsteer.datasets import rendered_documents
from groundsteer.datasets.document_contents import generate_document_content
from groundsteer.datasets.rendered_documents import render_documents


def test_a_label_is_null_if_and_only_if_its_key_is_not_printed():
    contents = [generate_document_content(random.Random(seed)) for seed in range(300)]
    for content in contents:
        assert len(content.labels) == 4
        assert content.labels == {key: content.printed_fields.get(key) for key in content.labels}
    assert {list(content.labels.values()).count(None) for content in contents} == {0, 1, 2}
    assert len({key for content in contents for key in content.labels}) >= 25


def test_a_document_depends_only_on_its_seed_and_index(tmp_path):
    def render_contents(directory_name, count, seed):
        records = render_documents(tmp_path / directory_name, count, seed)
        return [(record.path.read_bytes(), record.fields) for record in records]

    documents = render_contents("first", 3, 0)
    assert render_contents("second", 2, 0) == documents[:2]
    assert render_contents("first", 1, 1)[0] not in documents


def test_text_is_never_clipped():
    for seed in range(100):
        rng, image = random.Random(seed), Image.new("RGB", (512, 512))
        rendered_documents._draw_text(image, generate_document_content(rng), 23, (255, 255, 255), rng)
        left, top, right, bottom = image.getbbox()
        assert min(left, top) >= 15 and max(right, bottom) <= 497
