"""Checkpoints with orbax. A save counts only once it is complete, so a kill loses nothing else."""

import pathlib
import re
from typing import Any

import kfac_tags as kt


class Checkpoints:
    """The last two saves of a pytree, each with notes that JSON can hold.

    Args:
        run: what tells this run from others. The folder of another run ends the program.
    """

    def __init__(self, folder: pathlib.Path, **run: Any) -> None:
        import orbax.checkpoint as ocp  # it takes seconds, so only runs that save pay for it

        if re.match(r"[\w+.-]{2,}:/", str(folder)):
            raise SystemExit(f"--checkpoints {folder} is a URL. Mount the bucket, or use a folder.")
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        self._args, self._folder, self._run = ocp.args, folder, dict[str, Any]()
        self.claim(**run)

    def claim(self, **run: Any) -> None:
        """Adds to what tells this run from others."""
        self._run |= run
        stored = {} if self.step is None else self.notes.get("made for", {})
        for name, value in run.items():
            if stored.get(name, value) != value:
                raise SystemExit(
                    f"{self._folder} holds another run, with {name} {stored[name]} and not "
                    f"{value}. Pass the same arguments, or a new folder. Nothing was overwritten."
                )

    @property
    def step(self) -> int | None:
        """That of the last complete save."""
        return self._manager.latest_step()

    @property
    def notes(self) -> dict[str, Any]:
        """Those of the last save, which may say what tree it holds."""
        wanted = self._args.Composite(notes=self._args.JsonRestore())
        return self._manager.restore(self.step, args=wanted)["notes"]

    def save(self, step: int, tree: Any, notes: dict[str, Any]) -> None:
        args, notes = self._args, notes | {"made for": self._run}
        both = args.Composite(tree=args.StandardSave(tree), notes=args.JsonSave(notes))
        self._manager.save(step, args=both)

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]]:
        """The last save, with the structure and the devices of `like`."""
        try:
            tree = self._tree(like)
        except ValueError:  # An earlier release may have stored another kind of state.
            tree = kt.adopt(self._tree(None), like)
        print(f"resuming after step {self.step}")
        return tree, self.notes

    def _tree(self, like: Any) -> Any:
        wanted = self._args.Composite(tree=self._args.StandardRestore(like))
        return self._manager.restore(self.step, args=wanted)["tree"]
