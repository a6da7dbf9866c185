import pathlib
import re

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = pathlib.Path(__file__).parent.parent
EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.filterwarnings("error::sobolev.SobolevWarning")
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    """Each page's blocks run in order, with JAX's own rules, and assert what they say."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})
    plt.close("all")
