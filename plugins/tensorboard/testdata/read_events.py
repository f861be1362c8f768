"""Prints, as JSON, what TensorBoard's own reader finds in a folder, with texts as the HTML that it would show."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0, "tensors": 0}).Reload()
found = {tag: [f"{e.step}={e.value:g}" for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
for tag in events.PluginTagToContent("text"):
    found[tag] = [f"{e.step}={markdown_to_safe_html(e.tensor_proto.string_val[0])}" for e in events.Tensors(tag)]
json.dump(found, sys.stdout)
