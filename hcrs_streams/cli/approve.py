"""`hcrs approve`: list the recommendations, or carry one out."""

import argparse
import asyncio
import re

from hcrs_streams.cli.text import dollars, print_json, table
from hcrs_streams.cli.watch import print_records
from hcrs_streams.client import Client
from hcrs_streams.errors import BadInput


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", metavar="ID", help="such as r-0-42; without it, the open ones are listed"
    )
    parser.add_argument("--url", help="ask `hcrs serve` at this address, and not Kafka")
    parser.add_argument(
        "--json", action="store_true", help="print the list as JSON, and answers as JSON Lines"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long to wait for the answer (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if args.id is not None and not re.fullmatch(r"r-[0-9]+-[0-9]+", args.id):
        raise BadInput(f"expected an id such as r-0-42, as `hcrs approve` lists them; got {args.id!r}")
    return asyncio.run(_run(args))


async def _run(args: argparse.Namespace) -> int:
    patience_s = args.timeout
    client = (
        Client.kafka(None, patience_s) if args.url is None else Client.http(args.url, timeout_s=patience_s)
    )
    async with client:
        if args.id:
            answers = await client.approve(args.id)
            print_records(answers, args.json)
            return int(any(answer["type"] == "refusal" for answer in answers))
        found = await client.recommendations()
    rows = (
        (
            r["id"],
            r["action"],
            r["expires"],
            r["message"],
            dollars(r["cost_per_hour"]) if "cost_per_hour" in r else "",
            dollars(r["saving_per_hour"]),
        )
        for r in found
    )
    if args.json:
        print_json(found)
    elif found:
        print(table(("ID", "ACTION", "OPEN UNTIL", "WHAT", "COSTS AN HOUR", "SAVES AN HOUR"), rows, left=4))
    else:
        print("No recommendation is open.")
    return 0
