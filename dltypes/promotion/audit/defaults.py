"""A call that relies on its framework's default, where the target's namesake has another."""

from __future__ import annotations

from dltypes.promotion.audit.lines import Remark
from dltypes.promotion.namesakes import TOPICS, framework_of
from dltypes.protocols.audit import Default


def other_default(used: Default, target: str, is_direct: bool) -> Remark | None:
    """A setting that the user chose is one that they know of."""
    topic, name = TOPICS[used.topic], framework_of(target)
    here, there = topic.frameworks[used.framework], topic.frameworks.get(name)
    # Inside a model, a layer's call is a library's. Only torch's layers mirror its functions.
    is_layer = used.topic.endswith("_norm") or (topic.is_layer and used.framework == "torch")
    is_users = is_direct or is_layer
    if there is None or not is_users or not used.setting == here.default != there.default:
        return None
    ours, theirs = (topic.text.format(each.default) for each in (here, there))
    message = f"`{used.topic}` {ours} in {used.framework}, and by default {theirs} in {name}"
    return Remark("other-default", message, f"write {there.spellings[here.default]}")
