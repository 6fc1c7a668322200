"""`lit-reason audit`."""

from lit_reason.analysis import audit as auditing
from lit_reason.analysis.wording import strict_json


def audit(
    logs: list[str],
    *,
    input_price: float | None = None,
    output_price: float | None = None,
    cached_price: float | None = None,
    route_column: str | None = None,
    output: str = "runs/audit",
    encoding: str | None = None,
    json: bool = False,
) -> None:
    """Show how much of a log's tokens and money goes on thinking, and where to start. Nothing is loaded or sent.

    Args:
        logs: Files, folders or patterns of logged requests and responses.
        input_price: The price of a million prompt tokens.
        output_price: The price of a million written tokens, thinking included.
        cached_price: The price of a million cached prompt tokens. By default --input_price.
        route_column: The column that names each request's route. By default a route is a model, a system prompt and
            a set of tools.
        output: The folder for the page.
        encoding: The files' encoding, if it is guessed wrongly.
        json: Print one JSON object in place of the text.
    """
    prices = {"input_price": input_price, "output_price": output_price, "cached_price": cached_price}
    bill = auditing.audit(logs, route_column=route_column, output=output, encoding=encoding, **prices)
    print(strict_json(bill.as_dict()) if json else bill)
