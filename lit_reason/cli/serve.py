"""`lit-reason serve`. Nothing heavy is imported before the extra is known to be there."""

from importlib.util import find_spec

from lit_reason.errors import require


def run(argv: list[str]) -> None:
    require(
        all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))),
        "the extra lit-reason[serve] is not installed: run pip install '.[serve]' in lit-reason's source folder",
    )
    from lit_reason.cli.trainer import ReasoningCLI
    from lit_reason.workflows.serve import ServeSettings, serve

    cli = ReasoningCLI(argv, "predict", {"": ServeSettings})
    serve(cli.settings, cli.own[""])
