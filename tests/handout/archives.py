"""Building the sdist and the wheel, and what must be in them."""

import email
import tarfile
import zipfile

from tests.handout.venvs import ROOT


def build(tools, folder):
    """The wheel is built from the sdist, so a file that the sdist lacks is missed too."""
    tools.install("build", "twine")
    tools.run("python", "-m", "build", "--outdir", folder, ROOT)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    tools.run("twine", "check", "--strict", sdist, wheel)
    return sdist, wheel


def check_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (described,) = (name for name in names if name.endswith(".dist-info/METADATA"))
        metadata = email.message_from_string(archive.read(described).decode())
    source = ROOT / "src"
    modules = {str(path.relative_to(source)) for path in source.rglob("*.py")}
    wanted = {*modules, "keepstep/py.typed", "keepstep/report/page.html"}
    packed = {name for name in names if ".dist-info/" not in name}
    assert packed == wanted, f"the wheel lacks {wanted - packed}, and has {packed - wanted} too"
    assert metadata["Summary"] and metadata["Requires-Python"], metadata.items()
    assert metadata.get_payload() == (ROOT / "README.md").read_text()


def check_sdist(sdist):
    """It has what the README tells its reader to run and to read."""
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    wanted = {
        "Makefile",
        "constraints.txt",
        "examples/demo.py",
        "docs/index.md",
        "tests/conftest.py",
    }
    wanted |= {"CHANGELOG.md", "CONTRIBUTING.md", "mkdocs.yml"}
    assert wanted <= names, f"the sdist lacks {wanted - names}"
