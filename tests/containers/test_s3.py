"""The compose stack with its data on a real S3 server, set up through `.env` alone."""

import json
import time

import boto3
import pytest
import yaml
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.containers.kubernetes import PROGRAMS
from tests.support import wait_until

KEY, SECRET = "reader", "made+up/for+this/test"
WEED = (
    "server -dir=/tmp -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64"
    " -volume.minFreeSpace=10MiB -s3 -s3.ip.bind=0.0.0.0 -s3.config=/etc/s3.json"
)


def write_settings(stack, key=KEY, secret=SECRET):
    (stack.folder / ".env").write_text(
        f"AWS_ACCESS_KEY_ID={key}\n"
        f"AWS_SECRET_ACCESS_KEY={secret}\n"
        "AWS_ENDPOINT_URL=http://s3:8333\n"
        "AWS_EC2_METADATA_DISABLED=true\n"
        'FEEDLINE_DATA_ROOT="/data s3://corpus/"\n'
    )


def start_s3(stack):
    """Return a client that may write. The servers' key may only list and read."""
    rights = {KEY: ["Read", "List"], "admin": ["Admin"]}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": may}
        for name, may in rights.items()
    ]
    (stack.folder / "s3.json").write_text(json.dumps({"identities": identities}))
    mounts = f"-v{PROGRAMS}/weed:/opt/weed:ro", f"-v{stack.folder}/s3.json:/etc/s3.json:ro"
    server = stack.start(
        "--network-alias=s3", *mounts, stack.images.rank, "/opt/weed", *WEED.split()
    )
    client = boto3.client(
        "s3",
        endpoint_url=f"http://{stack.address(server)}:8333",
        aws_access_key_id="admin",
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(proxies={}, retries={"total_max_attempts": 1}),
    )

    def has_made_a_bucket():
        try:
            return client.create_bucket(Bucket="corpus")
        except (BotoCoreError, ClientError):
            time.sleep(0.5)

    wait_until(has_made_a_bucket, "the S3 server", 120)
    return client


@pytest.fixture
def stack(stack):
    """data/job.yaml names local files, for the replay, and data/s3.yaml their copies on S3."""
    stack.variables["JOBS"] = ""
    stack.compose("up --no-start server")  # It makes the network.
    s3 = start_s3(stack)
    code, prose = (
        (stack.data / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
        for name in ("code", "prose")
    )
    for name, lines in {"code": code, "prose": prose[::2], "extra": prose[1::2]}.items():
        (stack.data / name).mkdir()
        for part in range(4):
            path, content = f"{name}/part {part}.jsonl", b"".join(lines[part::4])
            (stack.data / path).write_bytes(content)
            s3.put_object(Bucket="corpus", Key=path, Body=content)
    job = yaml.safe_load((stack.data / "job.yaml").read_text())
    for file, root in {"job.yaml": "", "s3.yaml": "s3://corpus/"}.items():
        job["sources"] = {
            "code": {"path": f"{root}code/", "weight": 1},
            "prose": {"path": f"{root}prose/*.jsonl", "weight": 1, "streaming": True, "window": 2},
        }
        (stack.data / file).write_text(yaml.safe_dump(job))
    return stack


def test_prepared_streamed_and_added_sources_give_the_rows_of_local_files(stack):
    write_settings(stack)
    stack.up()
    stack.feedline("submit /data/s3.yaml")
    ranks = stack.ranks(2)
    ranks[0].train_past(20)
    step = stack.feedline("add sample extra s3://corpus/extra/ weight=2")["step"]
    for rank in ranks:
        rank.train_past(step + 100)
    added = {"extra": {"path": str(stack.data / "extra"), "weight": 2}}
    stack.check_replay(ranks, [{"step": step, "sources": added}])
    assert SECRET not in stack.compose("logs server")


def test_a_wrong_key_is_named_and_the_right_one_then_works(stack):
    for wrong in ({"secret": "mistyped"}, {"key": "nobody"}):
        write_settings(stack, **wrong)
        stack.up()
        refused = stack.shell("docker compose exec server feedline submit s3.yaml", check=False)
        said = " ".join(refused.stderr.split())
        print(said)
        assert refused.returncode
        assert "Access to s3://corpus/code/ is denied" in said
        assert "AWS_SECRET_ACCESS_KEY" in said
        assert "mistyped" not in said

    write_settings(stack)
    stack.up()
    assert stack.feedline("submit s3.yaml")["state"] == "ready"
