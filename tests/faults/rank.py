"""One rank's process. It answers each line of standard input with a line of JSON."""

import json
import sys

from feedline import FeedlineError, Loader
from tests.faults.corpus import rows_of


def obey(loader, verb, argument):
    if verb == "resume":
        return loader.load_state_dict(argument)
    if verb == "close":
        return loader.close()
    if verb == "change":
        answer = loader.change(**argument)
        return {"id": answer["id"], "step": answer["step"]}
    rows = rows_of(next(loader))
    return {"rows": rows, "step": loader.last.step, "state": loader.state_dict()}


def main(address, job, rank, world_size, way):
    place = {"rank": int(rank), "world_size": int(world_size)}
    if way == "sent":
        place["direct"] = False
    with Loader(address, job, format="numpy", timeout=120, **place) as loader:
        for line in sys.stdin:
            try:
                answer = {"result": obey(loader, *json.loads(line))}
            except FeedlineError as error:
                answer = {"error": type(error).__name__, "message": str(error)}
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
