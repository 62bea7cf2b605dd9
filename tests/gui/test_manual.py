import re

from impasto.gui.manual import write_manual


def test_every_link_between_the_manuals_pages_leads_somewhere(tmp_path):
    first = write_manual(tmp_path)
    assert 'href="docs/first-lora.html"' in first.read_text("utf-8")
    for page in tmp_path.rglob("*.html"):
        links = re.findall(r'(?:href|src)="([\w./-]*)(?:#([^"]*))?"', page.read_text("utf-8"))
        for name, anchor in links:
            target = page.parent / name if name else page
            assert target.is_file(), f"{page.name}: {name}"
            assert not anchor or f'id="{anchor}"' in target.read_text("utf-8"), anchor
