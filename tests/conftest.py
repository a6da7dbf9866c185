import hypothesis
import jax
import jaxtyping
import pytest

# Shapes in annotations are checked on every call that the tests make.
jaxtyping.install_import_hook(["sketchops", "sobolev"], "beartype.beartype")

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# The suite's time is nearly all compilation, of programs that then run once.
jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=8,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param
