"""Sends prompts to the server with OpenAI's own client, and prints a line of JSON for
each answer. At the end it says on standard error how many tokens came in a second."""

import argparse
import asyncio
import itertools
import json
import sys
import time
import warnings
from collections.abc import Iterator

from openai import AsyncOpenAI


async def complete(
    client: AsyncOpenAI, prompt: str, tokens: int, stream: bool
) -> tuple[list[int], str]:
    answer = await client.completions.create(
        model="gpt2", prompt=prompt, max_tokens=tokens, temperature=0, stream=stream
    )
    chunks = [chunk async for chunk in answer] if stream else [answer]
    choices = [chunk.choices[0] for chunk in chunks]
    if choices[-1].finish_reason is None:
        sys.exit(f"the answer to {prompt!r} was cut short")
    ids = [token for choice in choices for token in choice.token_ids]
    return ids, "".join(choice.text for choice in choices)


async def serve(args: argparse.Namespace, prompts: Iterator[str]) -> None:
    # With no retries, so that any request that fails shows.
    client = AsyncOpenAI(base_url=args.url, api_key="unused", max_retries=0)

    async def one_client() -> int:
        count = 0
        for prompt in prompts:
            ids, text = await complete(client, prompt, args.tokens, not args.whole)
            line = {"prompt": prompt, "tokens": ids, "text": text}
            print(json.dumps(line), flush=True)
            count += len(ids)
        return count

    start = time.monotonic()
    counts = await asyncio.gather(*(one_client() for _ in range(args.clients)))
    rate = sum(counts) / (time.monotonic() - start)
    print(f"{rate:.1f} tokens a second", file=sys.stderr)
    await client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--clients", type=int, default=1, help="requests at once")
    parser.add_argument("--requests", type=int, help="they take the prompts in turn")
    parser.add_argument("--whole", action="store_true", help="do not stream")
    args = parser.parse_args()
    # OpenAI itself has moved on to other endpoints, and its client says so.
    warnings.simplefilter("ignore", DeprecationWarning)
    count = args.requests or len(args.prompts)
    asyncio.run(serve(args, itertools.islice(itertools.cycle(args.prompts), count)))


if __name__ == "__main__":
    main()
