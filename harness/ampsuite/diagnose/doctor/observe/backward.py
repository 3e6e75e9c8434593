"""Watches backward passes, and whatever clears or edits gradients, and keeps the ledger."""

from dataclasses import replace
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.tensors import measurable, nodes_behind, tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.events import Backward, Call, Scale
from ampsuite.diagnose.doctor.observe.forward import Tracer
from ampsuite.diagnose.doctor.observe.ledger import Edit, Leftover, Slot
from ampsuite.diagnose.doctor.observe.op_log import Op
from ampsuite.diagnose.doctor.observe.overhead import Clocks
from ampsuite.diagnose.doctor.observe.run import Listener, WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying

SCALE_KEY = "ampsuite.scale"  # in the metadata of the node that multiplies a loss by the scale


class Gradients(Listener):
    """Keeps the ledger up to date through backward passes, clipping, clearing and edits."""

    def __init__(self, run: WatchedRun) -> None:
        self._run = run
        self.tracer = Tracer(run, self._before_write)
        run.events.subscribe(self)

    def install(self, spies: Spies) -> None:
        spies.spy(torch.Tensor, "backward", self.untraced)
        spies.spy(torch.autograd, "backward", self._backward)
        spies.spy(torch.autograd, "grad", self._grad)
        spies.spy(type(torch.autograd.Variable), "__call__", self._rewrap)
        spies.spy(torch.cuda.CUDAGraph, "replay", self._replay)
        spies.spy(torch.nn.Module, "zero_grad", self._zero_module)
        spies.spy(torch.optim.Optimizer, "zero_grad", self._zero_optimizer)
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            spies.spy(owner, "clip_grad_norm_", self.clip_norm)
            spies.spy(owner, "clip_grad_value_", self._clip_by_any_means)
            spies.spy(owner, watchpoints.CLIP_WITH_NORM, self._clip_by_any_means)

    def untraced(self, *_: Any, **__: Any) -> Spying:
        """Spares the tracer the insides of a call that is watched as a whole."""
        if self.tracer.pause():
            yield
            self.tracer.resume()

    def _rewrap(self, kind: type, *args: Any, **kwargs: Any) -> Spying:
        """`Variable(loss)` detaches, and no function mode sees it."""
        result, _ = yield
        self._run.op_log.add(Op("Variable", kind, args, kwargs, result, sites.here()))

    def catch_up(self, slots: list[Slot] | None = None) -> None:
        """Accounts for changes that no wrapper saw."""
        for slot in self._run.ledger.changed(slots):
            old = slot.history
            if slot.mark is None:
                slot.history = ledger.after_clearing(old, sites.here())
            elif old.scaled and old.edit is None:
                self._run.suspect("edit", times=2)
                slot.history = replace(old, edit=_UNSEEN_EDIT)
            elif not old.fresh:
                slot.history = ledger.FOREIGN

    def _backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> Spying:
        if not self._run.in_backward:  # checkpointing starts backward passes inside one
            yield from self._differentiate(tensors, grad_tensors, returns=False)

    def _grad(
        self, outputs: Any, inputs: Any, grad_outputs: Any = None, *_: Any, **__: Any
    ) -> Spying:
        if not self._run.in_backward:
            yield from self._differentiate(outputs, grad_outputs, returns=True)

    def _differentiate(self, outputs: Any, seeds: Any, returns: bool) -> Spying:
        run = self._run
        roots = tuple(tensors_in(outputs))
        run.events.on_work_begins()
        run.track_parameters()
        self.catch_up()
        run.events.on_edits_end()
        scale, unscaled = self._scaling(roots, list(tensors_in(seeds)))
        backward = Backward(sites.here(), run.tick(), run.step, roots, scale, unscaled, returns)
        backward.callers = sites.stack()
        backward.traced = self.tracer.allowed and run.budget.traces_ops
        run.backwards.append(backward)
        run.seen.backward_passes += 1
        run.seen.expects_steps |= bool(run.optimizers)
        run.note_framework()
        leftover = None if returns else self._sample_leftover(backward)
        run.events.on_backward_begins(backward)
        self.tracer.pause()
        run.in_backward = True
        clocks = Clocks.now()
        result, error = yield
        run.budget.backward_ran(since=clocks)
        run.in_backward = False
        run.unhook_nodes()
        reached = run.ledger.changed()
        ledger.rewrite(reached, lambda old: ledger.after_backward(old, backward, leftover))
        if returns and error is None:
            if len(run.op_log.returned) > 4096 or not run.scalers:
                run.op_log.returned = {}
            if run.scalers:
                run.op_log.returned.update({id(g): (g, backward) for g in tensors_in(result)})
        run.events.on_backward_ends(backward, error)
        if error is not None:
            backward.failed = True
            run.failed(error)
            backward.failed = False
        self.tracer.resume()

    def _replay(self, *_: Any, **__: Any) -> Spying:
        """A CUDA graph may fill gradients, and their version counters do not show it."""
        # The graphs of torch.compile and make_graphed_callables leave `.grad` to autograd.
        if not sites.called_from_outside_torch():
            return
        yield
        run = self._run
        run.events.on_work_begins()
        self.catch_up()
        held = (slot for slot in run.ledger.slots.values() if slot.mark is not None)
        ledger.rewrite(held, lambda old: old if old.fresh else ledger.FOREIGN)
        run.note("The script replays a CUDA graph, and what runs inside it was not seen.")

    def _scaling(self, roots: Any, seeds: list[torch.Tensor]) -> tuple[Scale | None, bool]:
        """The scale that the loss carries, and whether some part of it carries none."""
        current = [scaler.scale for scaler in self._run.scalers.values()]
        if not current:
            return None, True
        if seeds:  # whatever scale there is came in with them
            return None, False
        found: list[Scale] = []

        def is_scaling(node: Any) -> bool:
            scale = watchpoints.metadata(node).get(SCALE_KEY) or self._scaled_by_hand(node, current)
            found.extend([scale] if scale else [])
            return scale is not None

        bare = any(hasattr(node, "variable") for node in nodes_behind(roots, is_scaling))
        return (found[0] if found else None), bare or not found

    def _scaled_by_hand(self, node: Any, current: list[Scale]) -> Scale | None:
        """The scale that this node multiplies by, as in `loss * scaler.get_scale()`."""
        for scale in current:
            if scale.read_by_script:
                try:
                    factor = watchpoints.constant_factor(node)
                except RuntimeError:  # already freed
                    return None
                on_host = isinstance(factor, torch.Tensor) and factor.device.type == "cpu"
                if on_host and factor.numel() == 1 and factor.item() == scale.value != 1:
                    return scale
        return None

    def _sample_leftover(self, backward: Backward) -> Leftover | None:
        """`grad.data.zero_()` leaves no mark, so used gradients are sampled before the pass."""
        used = [slot for slot in self._run.ledger.slots.values() if slot.history.used_by]
        grads = [slot.param.grad for slot in used if measurable(slot.param.grad)]
        if not grads:
            return None
        leftover = Leftover(backward, used[0].history.used_in)
        sample = sorted(grads, key=torch.numel)[:4]
        self._run.readback.read(watchpoints.norms(sample), lambda norms: _set_norm(leftover, norms))
        return leftover

    def _zero_module(self, module: torch.nn.Module, *_: Any, **__: Any) -> Spying:
        yield from self._zero(None)

    def _zero_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> Spying:
        run = self._run
        known = run.optimizer(optimizer)
        known.last_cleared = Call(sites.here(), run.tick(), run.step)
        if any(slot.history.fresh for slot in known.slots):
            known.discarded = known.last_cleared
        yield from self._zero(known.slots)

    def _zero(self, slots: list[Slot] | None) -> Spying:
        site = sites.here()
        traced = self.tracer.pause()
        self._run.in_zero_grad = True
        yield
        self._run.in_zero_grad = False
        changed = self._run.ledger.changed(slots)
        ledger.rewrite(slots or changed, lambda old: ledger.after_clearing(old, site))
        if traced:
            self.tracer.resume()

    def clip_norm(self, parameters: Any, max_norm: Any, *_: Any, **__: Any) -> Spying:
        if self._run.in_clip:
            return
        known = ledger.histories(self._run.ledger.slots.values())
        if all(each is ledger.EMPTY or (each.fresh and not each.scaled) for each in known):
            yield from self.untraced()
            return
        self.catch_up()
        self._run.events.on_edits_end()
        traced = self.tracer.pause()
        self._run.in_clip = True
        norm, error = yield
        self._run.in_clip = False
        scaled = [slot for slot in self._run.ledger.changed() if slot.history.scaled]
        if error is None and scaled:
            self._run.events.on_norm_clipped(scaled, norm, float(max_norm), sites.here())
        if traced:
            self.tracer.resume()

    def _clip_by_any_means(self, *_: Any, **__: Any) -> Spying:
        """Judged by its effect, like a clip by hand."""
        if not self._run.in_clip:
            self._run.events.on_edit_begins(sites.here())
            yield from self.untraced()

    def _before_write(self, name: str, target: Any) -> None:
        """Notices an in-place op on a gradient, also one that goes through `.data`."""
        run = self._run
        for tensor in target if isinstance(target, (list, tuple)) else (target,):
            if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
                return
            slot = run.ledger.holder_of(tensor)
            if slot is None:
                return
            if name == "zero" and (grad := slot.param.grad) is not None:
                slot.history = ledger.after_clearing(slot.history, sites.here())
                slot.mark = (id(grad), watchpoints.version(grad) + (tensor is grad))
            elif slot.history.scaled:
                run.events.on_edit_begins(sites.here())
                return
            elif not slot.history.fresh:
                slot.history = ledger.FOREIGN

    def on_gradient_to_be_assigned(self, param: torch.Tensor, value: Any) -> None:
        slot = self._run.ledger.slots.get(id(param))
        if slot and slot.history.scaled and value is not None:
            self._run.events.on_edit_begins(sites.here())

    def on_gradient_assigned(self, param: torch.Tensor, value: Any) -> None:
        run = self._run
        slot = run.ledger.slots.get(id(param))
        # FSDP delivers a backward pass's gradients by assignment.
        if slot is None or run.in_step or (run.in_backward and value is not None):
            return
        run.ledger.changed([slot])
        if value is None:
            slot.history = ledger.after_clearing(slot.history, sites.here())
        elif id(value) in run.op_log.returned:
            slot.history = ledger.after_backward(ledger.EMPTY, run.op_log.returned[id(value)][1])
        elif not slot.history.scaled:
            slot.history = ledger.FOREIGN


_UNSEEN_EDIT = Edit(None)


def _set_norm(leftover: Leftover, norms: list[float]) -> None:
    leftover.norm = sum(norms)
