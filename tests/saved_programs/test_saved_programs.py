"""Each folder holds what `save.py` wrote with the release that began that format version."""

from pathlib import Path

import pytest
import torch

import ssdnumba_adapters.torch  # noqa: F401 (it registers the operators)

HERE = Path(__file__).parent
PROGRAMS = [str(path.relative_to(HERE)) for suffix in ("pt2", "jit") for path in sorted(HERE.glob(f"*/*.{suffix}"))]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_program_gives_what_it_gave(name):
    path = HERE / name
    calls = torch.load(path.with_name("calls.pt"))
    program = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    found = program(*calls["inputs"])
    torch.testing.assert_close(tuple(found), calls["results"][path.stem], rtol=1e-5, atol=2e-5)
