from typing import Annotated

from fastapi import FastAPI, Path

import mop

api = FastAPI()


@api.get("/primes/{below}")
async def primes(below: Annotated[int, Path(ge=2, le=10**8)]):
    # The counting happens in another process, so this one goes on serving.
    count = await mop.current().aio.call("sieve", "count", {"below": below})
    return {"below": below, "primes": count}
