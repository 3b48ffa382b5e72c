"""A job as the dataloader of torchtitan 0.3."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torchtitan

from feedline import _checks
from feedline.errors import InvalidError
from feedline.loader import Loader

if not torchtitan.__version__.startswith("0.3."):
    raise ImportError(
        f"Feedline follows the dataloader of torchtitan 0.3, and this is {torchtitan.__version__}, "
        "which has another. Run `pip install 'torchtitan==0.3.*'`."
    )

from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.trainer import Trainer

__all__ = ["FeedlineDataLoader"]


class FeedlineDataLoader(BaseDataLoader):  # type: ignore[misc]
    """Gives torchtitan a job's batches, with shifted labels, on every pipeline stage.

    Set `config.dataloader = FeedlineDataLoader.Config(address=..., job=...)`. One optimizer step is
    one step of the job, from step 0 or from a checkpoint of any world size. `loader` is the Loader.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """Where the batches come from. The token and TLS are taken from the environment."""

        address: str = "localhost:7470"
        """The server's `host:port`, or several replicas' with commas."""
        job: str = ""
        """The name of a job in mode `pack` or `binpack`."""
        timeout: float = 300
        """The seconds without progress after which it raises."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        seq_len: int,
        local_batch_size: int,
        tokenizer: Any = None,
        snapshot_every_n_steps: int | None = None,
    ) -> None:
        del tokenizer, snapshot_every_n_steps  # The job tokenizes, and a state needs no snapshot.
        if config.dataset or config.dataset_path:
            raise InvalidError("Remove the dataloader's dataset: the job's sources are the data.")
        self.loader = Loader(
            config.address,
            config.job,
            rank=dp_rank,
            world_size=dp_world_size,
            start_step=0,
            shift=True,
            timeout=config.timeout,
        )
        self._seq_len, self._micro_batch_size = seq_len, local_batch_size
        # The Trainer tells a dataloader the size of a micro-batch, but not how many make a step.
        trainer = _checks.caller_of_kind(Trainer)
        self._micro_batches = trainer and (
            trainer.gradient_accumulation_steps * trainer.num_pipeline_parallel_microbatches
        )

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Any]]:
        self._fit_the_job()  # Only now has a checkpoint said at which step.
        for batch in self.loader:
            yield {"input": batch["input_ids"], "positions": batch["position_ids"]}, batch["labels"]

    def state_dict(self) -> dict[str, Any]:
        """Return the position, which is the same on every rank."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint."""
        self.loader.load_state_dict(state_dict)

    def _fit_the_job(self) -> None:
        """Refuse a job whose batches are not those that torchtitan is set up for."""
        outlook = self.loader.outlook()
        if outlook.mode not in ("pack", "binpack"):
            raise InvalidError(
                f"torchtitan needs rows of one length, and the job has `mode: {outlook.mode}`. "
                "Give it `mode: pack` or `mode: binpack`."
            )
        if outlook.seq_len is None:
            raise InvalidError("torchtitan needs a later Feedline server than 0.1.0. Upgrade it.")
        if outlook.seq_len != self._seq_len:
            raise InvalidError(
                f"The job has rows of {outlook.seq_len} tokens at step {outlook.step}, but "
                f"training.seq_len is {self._seq_len}. Set it to {outlook.seq_len}."
            )
        [rows], at_once = outlook.batch_sizes, self._micro_batch_size * self.loader.world_size
        parts = self._micro_batches or max(1, rows // at_once)
        if parts * at_once != rows:
            raise InvalidError(
                f"The job has {rows} rows at step {outlook.step}, but torchtitan expects "
                f"{parts * at_once}. Set training.global_batch_size to {rows}, with a "
                f"local_batch_size that divides {rows // self.loader.world_size}."
            )
        self.loader.micro_batches = parts
        self.loader.limit_shapes(
            batch_size=rows,
            seq_len=self._seq_len,
            reason=(
                "torchtitan keeps one shape. Stop it at a checkpoint, make the change then, and "
                "resume with the new training.global_batch_size or training.seq_len."
            ),
        )
