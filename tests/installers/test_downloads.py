import hashlib
import zipfile

import pytest

from impasto_common.errors import ImpastoError, Refused
from impasto_installers.proposals import propose
from tests.installers.machines import amd_on_windows, set_up, torch_of, write_zluda


@pytest.fixture
def amd(site, tmp_path):
    return amd_on_windows(tmp_path)


def test_nothing_is_fetched_without_consent(amd, site):
    with pytest.raises(Refused, match=r"github.com.*MIT.*--backend zluda --yes"):
        set_up(amd, "zluda")
    assert site.requests == []


def test_with_consent_it_is_fetched_once(amd, site, home):
    assert torch_of(set_up(amd, "zluda", consent=True)) == "2.7.1+cu118"
    [folder] = (home / "zluda").iterdir()
    assert (folder / "cublas64_11.dll").read_text() == "cublas.dll"
    assert propose(amd, "zluda")[0].download_mib == 0
    set_up(amd, "zluda")
    assert site.requests.count("/zluda.zip") == 1


def test_own_copy_needs_no_download(amd, site, tmp_path):
    with pytest.raises(Refused, match="not a ZLUDA release"):
        set_up(amd, "zluda", own_copy=tmp_path / "mine")
    zipfile.ZipFile(site.folder / "zluda.zip").extractall(tmp_path / "mine")
    set_up(amd, "zluda", own_copy=tmp_path / "mine")
    assert not propose(amd, "zluda")[0].needs_consent
    assert "/zluda.zip" not in site.requests


@pytest.mark.parametrize(("content", "message"), [(None, "Could not download"), (b"PK", "damaged")])
def test_bad_download_leaves_nothing(amd, site, home, content, message):
    (site.folder / "zluda.zip").unlink()
    if content:
        (site.folder / "zluda.zip").write_bytes(content)
    with pytest.raises(ImpastoError, match=f"{message}.*--zluda FOLDER"):
        set_up(amd, "zluda", consent=True)
    assert list((home / "zluda").iterdir()) == []


def test_pinned_hash_is_checked(amd, site, home):
    with (home / "hardware.toml").open("a") as table:
        right = hashlib.sha256((site.folder / "zluda.zip").read_bytes()).hexdigest()
        table.write(f'sha256 = "{right}"\n')
    write_zluda(site.folder / "zluda.zip", "another.dll")
    with pytest.raises(ImpastoError, match=f"not {right}"):
        set_up(amd, "zluda", consent=True)


def test_archive_cannot_write_outside_its_folder(amd, site, home):
    write_zluda(site.folder / "zluda.zip", "../../../../escaped")
    set_up(amd, "zluda", consent=True)
    assert list(home.rglob("escaped")) == []
