"""Adapters that come and go under traffic. Each name has two versions, which take turns."""

from support.adapters import Adapter, load, unload
from support.soak.controls import Span, versions_for
from support.soak.references import as_served, plain_model
from support.soak.report import Fault

VERSIONS = {
    "a": (Adapter(2), Adapter(24)),
    "b": (Adapter(16), Adapter(16, seed=1)),
    "c": (Adapter(8, ("q_proj", "v_proj")), Adapter(5, ("gate_proj", "down_proj"))),
    # Rank 1 on every module magnifies FP8's rounding, until the reference itself fails in bfloat16.
    "d": (Adapter(17, ("o_proj", "up_proj")), Adapter(1, ("k_proj", "down_proj"))),
}
ROOM = "--enable-lora --max-lora-rank 24 --lora-target-modules all"
ADAPTED, REPLACED = "answers from adapters", "adapters replaced in mid-flight"
_CHANGES_A_WAVE = 4


class Shelf:
    """A name's path is a link. sglang reads it again when a request wants an unloaded adapter."""

    def __init__(self, client, folder, report):
        self.client, self.folder, self.events = client, folder, report.events
        self.names = list(VERSIONS) if client.server.info["enable_lora"] else []
        self.switches = {name: [] for name in self.names}
        for name in self.names:
            for version, adapter in enumerate(VERSIONS[name]):
                adapter.write(plain_model(client.server), folder / f"{name}-{version}")
            self._link(name)

    def references(self, bases):
        """Under a checkpoint's number, and under that with a name and its version."""
        server = self.client.server
        return {index: as_served(server, base) for index, base in enumerate(bases)} | {
            (checkpoint, name, version): as_served(server, base, adapter)
            for checkpoint, base in enumerate(bases)
            for name in self.names
            for version, adapter in enumerate(VERSIONS[name])
        }

    def narrow(self, checkpoints, answer):
        """The keys of the references that can have given the answer."""
        if not (name := answer.turn.adapter):
            return checkpoints
        self.events[ADAPTED] += 1
        versions = versions_for(self.switches[name], answer.exchange)
        return {(checkpoint, name, version) for checkpoint in checkpoints for version in versions}

    def draw_changes(self, rng):
        """For one wave: a name, and whether to leave its next load to a request."""
        names = rng.sample(self.names, _CHANGES_A_WAVE) if self.names else []
        return [(name, rng.random() < 0.5) for name in names]

    async def load_all(self):
        for name in self.names:
            await self._call(load, name, self.folder / name)

    async def unload_all(self):
        """It would hang if a request, however it ended, still held its adapter."""
        for name in self.names:
            await self._call(unload, name)

    async def replace(self, change):
        (name, waits_for_a_request), span = change, Span()
        self.events[REPLACED] += bool(self.client.in_flight)
        self.switches[name].append(span)
        if waits_for_a_request:
            self._link(name)
        await self._call(unload, name)
        if not waits_for_a_request:  # meanwhile a request may bring the old one back
            self._link(name)
            await self._call(load, name, self.folder / name)
        span.close()

    def _link(self, name):
        link = self.folder / "next"
        link.symlink_to(self.folder / f"{name}-{len(self.switches[name]) % 2}")
        link.replace(self.folder / name)

    async def _call(self, action, *arguments):
        """No request may have asked for an adapter since its last unload."""
        response = await self.client.call(action, self.client.server, *arguments)
        if not (response.ok or (action is unload and "does not exist" in response.text)):
            raise Fault(f"an adapter did not {action.__name__}", detail=response.text)
