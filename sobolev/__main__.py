"""Train a surrogate of a built-in problem, and print its errors."""

import argparse
import functools
import importlib
import pathlib
import time

import jax

from . import directions, evaluate, problems, train

_PROBLEMS = {
    "bachelier": problems.bachelier,
    "bachelier-mc": functools.partial(problems.bachelier, paths=1),
    "heston": problems.heston,
    "cubic": problems.cubic,
    "rosenbrock": problems.rosenbrock,
    "ellipsoid": problems.ellipsoid,
    "rotated-ellipsoid": functools.partial(problems.ellipsoid, rotated=True),
    "ackley": problems.ackley,
    "cnn": problems.cnn,
}
_RULES = {
    "auto": lambda rank: directions.Auto(),
    "full": lambda rank: directions.Full(),
    "random": directions.Random,
    "pca": directions.GradientPCA,
    "randsvd": directions.RandSVD,
    "streaming": directions.Streaming,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m sobolev", description=__doc__)
    add = parser.add_argument
    add("problem", nargs="?", default="bachelier", choices=_PROBLEMS)
    add("--order", type=int, choices=range(4), help="the highest to supervise (2)")
    add("--directions", default="auto", choices=_RULES, help="the direction rule")
    add("--rank", type=int, default=3, help="of any rule but auto and full (3)")
    add("--samples", type=int, help="the number of labelled points (8192)")
    add("--steps", type=int, help="train for exactly this long")
    add("--seed", type=int, default=0)
    add("--plot", type=pathlib.Path, metavar="FILE", help="predicted against true")
    args = parser.parse_args(argv)

    plot = None
    try:
        if args.plot:  # Whatever is wrong with it should show before training.
            plot = importlib.import_module(".plot", __package__)
            formats = plot.Figure().canvas.get_supported_filetypes()
            if (
                args.plot.suffix[1:].lower() not in formats
                or not args.plot.parent.is_dir()
            ):
                parser.error(
                    "--plot needs a file such as fit.png, in a folder that exists"
                )
        started, reference = time.perf_counter(), _PROBLEMS[args.problem]()
        key, test_key = jax.random.split(jax.random.key(args.seed))
        fit = train(
            reference,
            key=key,
            order=args.order,
            directions=_RULES[args.directions](args.rank),
            samples=args.samples,
            steps=args.steps,
        )
    except ModuleNotFoundError as error:
        parser.error(f'{error}. Install the extras: pip install ".[plot,mnist]"')
    except ValueError as error:
        parser.error(str(error))

    seconds = time.perf_counter() - started
    print(
        f"Trained {args.problem} to order {fit.order} on {len(fit.dataset):,} points "
        f"in {seconds:.1f} s."
    )
    if reference.output_names == ("price",):
        print("The value is the price, first order is delta, and second is gamma.")
    print(f"\n{evaluate(fit.surrogate, reference, key=test_key)}")
    if plot is not None:
        plot.derivatives(fit.surrogate, reference, key=test_key).savefig(args.plot)


if __name__ == "__main__":
    main()
