"""Where ONNX Runtime would run each node: on the GPU, on the CPU, or nowhere.

It offers a node to CUDA and then to the CPU. If neither takes it, it unfolds the op's definition
and tries again, or else runs float16 in float32 between casts of its own.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.formats.onnx.graph import Graph, Model
from dltypes.formats.onnx.schemas import newest_opsets
from dltypes.inference.uses import Survey, Use, untyped
from dltypes.protocols.runtimes import Fit, Support
from dltypes.symbolic.constraint import FALSE, TRUE
from dltypes_onnx.providers import matching
from dltypes_onnx.providers.kernels import Build, Kernels

_RECURRENT = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_PEEPHOLES = 7
# The one becomes a weight, and the other a Loop around its subgraph.
_WITHOUT_KERNELS = ("Constant", "SequenceMap")


class Placement:
    oldest_opset = 7

    def __init__(self, build: Build) -> None:
        self._build, self._cuda = build, build.cuda
        self.title, self.ir_version = f"ONNX Runtime {build.version}", build.loads.get("ir")
        self._newest = {domain: build.newest_opset(domain) for domain in newest_opsets()}

    def newest_opset(self, domain: str) -> int | None:
        return self._newest.get(domain)

    def fit(self, use: Use) -> Fit:
        if use.title in _WITHOUT_KERNELS:
            return Fit.GOOD
        if self._refused_form(use):
            return Fit.NONE
        if matching.has_kernel(self._cuda, use) and not _left_to_cpu(use):
            return Fit.GOOD
        if not matching.has_kernel(self._build.cpu, use) and not self._can_widen(use):
            return Fit.NONE
        return Fit.POOR if any(self._fallback(use)) else Fit.GOOD

    def judge(self, model: Model, signature: Signature) -> Support:
        if too_new := list(self._too_new(model)):
            return Support(self._build.version, too_new)
        defined = self._build.cpu | self._cuda
        self._untyped: list[Use] = []
        self._survey = Survey(model, signature, lambda use: matching.output_dtypes(defined, use))
        found = list(self._place_all(self._survey.uses))
        return Support(self._build.version, [*found, *untyped(self._untyped)])

    def _too_new(self, model: Model) -> Iterator[Finding]:
        release = ".".join(self._build.version.split(".")[:2])
        target = f"onnxruntime-{'cuda' if self._cuda else 'cpu'}@{release}"
        hint = f"run `dltypes convert` with `--target {target}`"
        versions = [("IR version", model.ir_version, self.ir_version)]
        for domain, newest in self._newest.items():
            versions.append((f"{domain} opset".strip(), model.opsets.get(domain, 0), newest))
        for name, used, limit in versions:
            if limit is not None and used > limit:
                message = f"it uses {name} {used}, and {self.title} stops at {limit}"
                yield Finding("target-unsupported", message, hint)

    def _refused_form(self, use: Use) -> matching.Gap | None:
        given, refuses = use.attributes, self._build.refuses
        if use.title in _RECURRENT and given.get("layout"):
            subject = f"{use.op} with the batch as its first axis"
            return matching.Gap(subject, "transpose, and use `layout` 0")
        if (
            use.title == "DFT"
            and "irfft" in refuses
            and given.get("inverse")
            and given.get("onesided")
        ):
            return matching.Gap(
                "a DFT that is both `inverse` and `onesided`", "use a later release"
            )
        for name in (name for name in given if f"{use.title}.{name}" in refuses):
            return matching.Gap(f"{use.op} with `{name}`", "use a later release")
        # It unfolds these to a ReduceMax of an earlier opset, which it then rejects.
        is_unfolded = use.title in ("LogSoftmax", "Softmax") and matching.takes_float16(use)
        is_unfolded = is_unfolded and not matching.has_kernel(self._cuda, use)
        if is_unfolded and "half-softmax" in refuses and use.opset >= 18:
            subject = f"{use.op} on float16 at opset {use.opset}"
            return matching.Gap(subject, "convert with `--opset 17`")
        return None

    def _can_widen(self, use: Use) -> bool:
        cpu = self._build.cpu
        return matching.takes_float16(use) and matching.has_kernel(cpu, use, widened=True)

    def _place_all(self, uses: Iterable[Use]) -> Iterator[Finding]:
        for use in uses:
            yield from self._place(use)
            keeps_all = "dead-branch" in self._build.refuses
            yield from self._place_all(
                use.in_subgraphs.values() if keeps_all else _loaded_within(use)
            )

    def _place(self, use: Use) -> Iterator[Finding]:
        cpu = self._build.cpu
        if use.title in _WITHOUT_KERNELS:
            return
        if form := self._refused_form(use):
            message = f"{self.title} has no kernel for {form.subject}"
            yield use.finding("target-unsupported", message, form.remedy)
            return
        is_on_cuda = matching.has_kernel(self._cuda, use) and not _left_to_cpu(use)
        if is_on_cuda or matching.has_kernel(cpu, use):
            if not matching.is_typed(self._cuda if is_on_cuda else cpu, use):
                self._untyped.append(use)
            yield from () if is_on_cuda else self._fallback(use)
            return
        can_widen, body = self._can_widen(use), self._body(use)
        if body is None:
            yield from self._fallback(use) if can_widen else [self._refusal(use)]
        elif use.is_local_call:
            yield from self._place_all(body)
        elif found := list(self._place_all(body)):
            # The nodes of a standard op's definition are not the user's to change.
            worst = next((f for f in found if f.severity == "error"), found[0])
            if can_widen and worst.severity == "error" and not any(map(self._refused_form, body)):
                yield from self._fallback(use)
            else:
                message = f"{worst.message}, which {use.title} unfolds to"
                yield use.finding(worst.code, message, worst.hint)

    def _body(self, use: Use) -> list[Use] | None:
        if use.is_local_call:
            return None if use.body is None else list(use.body.values())
        if use.stored.domain not in self._newest or not _has_onnx():
            return None
        from dltypes_onnx.providers.definitions import unfolded

        return unfolded(self._survey, use)

    def _fallback(self, use: Use) -> Iterator[Finding]:
        # The runtime folds constants, and keeps arithmetic on shapes on the CPU by choice.
        if not self._cuda or use.is_constant or use.is_shape_arithmetic:
            return
        subject, remedy = self._gap(self._cuda, use)
        message = f"{self.title} has no CUDA kernel for {subject}, and runs it on the CPU"
        yield use.finding("cpu-fallback", message, f"{remedy}, or accept the copies")

    def _refusal(self, use: Use) -> Finding:
        domain = use.stored.domain
        if use.is_local_call:
            message = "its functions unfold to too many nodes"
            return use.finding("target-unchecked", message, "load it in the target")
        kernels = self._cuda if (domain, use.op) in self._cuda else self._build.cpu
        subject, remedy = self._gap(kernels, use)
        providers = "CUDA or CPU" if self._cuda else "CPU"
        message = f"{self.title} has no {providers} kernel for {subject}"
        if domain in self._newest and not _has_onnx():
            message += ", and only the onnx package can tell whether it unfolds to other ops"
            return use.finding("target-unchecked", message, "run `pip install onnx`")
        if domain in self._newest:
            from dltypes_onnx.providers.definitions import last_defined

            if opset := last_defined(use):
                remedy = (
                    f"convert with `--opset {opset}`, where it unfolds to other ops, or {remedy}"
                )
        return use.finding("target-unsupported", message, remedy)

    def _gap(self, kernels: Kernels, use: Use) -> matching.Gap:
        if matching.has_kernel(kernels, use):
            subject = f"{use.title} with {_left_to_cpu(use)} at opset {use.opset}"
            return matching.Gap(subject, "export it without that")
        return matching.gap(kernels, use, self._newest.get(use.stored.domain, 1))


def _loaded_within(use: Use) -> Iterable[Use]:
    """Of an If whose condition is a constant, the runtime keeps one branch."""
    condition = use.input(0) if use.title == "If" and use.fixed[:1] == [True] else None
    if condition and condition.items in ((TRUE,), (FALSE,)):
        kept = use.attributes.get("then_branch" if condition.items == (TRUE,) else "else_branch")
        if isinstance(kept, Graph):
            return (use.in_subgraphs[node] for node in kept.nodes if node in use.in_subgraphs)
    return use.in_subgraphs.values()


def _has_onnx() -> bool:
    return importlib.util.find_spec("onnx") is not None


def _left_to_cpu(use: Use) -> str | None:
    """The form of a node for which the CUDA provider passes it on, though it has a kernel."""
    given = use.attributes
    forms: dict[str, object] = {}
    if use.title in _RECURRENT:
        activations = [str(name).lower() for name in use.listed("activations")]
        forms = {
            "other activations": activations != (_RECURRENT[use.op] * 2)[: len(activations)],
            "`input_forget`": given.get("input_forget"),
            "peepholes": use.input(_PEEPHOLES),
            "`linear_before_reset` off": use.op == "GRU" and not given.get("linear_before_reset"),
            **{
                f"`{name}`": name in given
                for name in ("activation_alpha", "activation_beta", "clip")
            },
        }
    elif use.title == "ConvTranspose":
        pads = use.listed("pads")
        forms = {
            "`auto_pad`": use.attribute("auto_pad", "").startswith("SAME"),
            "uneven `pads`": pads[: len(pads) // 2] != pads[len(pads) // 2 :],
        }
    elif use.title in ("ArgMax", "ArgMin"):
        forms = {"`select_last_index`": given.get("select_last_index")}
    return next((form for form, is_so in forms.items() if is_so), None)
