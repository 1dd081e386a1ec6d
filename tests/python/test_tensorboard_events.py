"""Reads the folder of events that is given, with TensorBoard's own reader."""

import io
import sys

from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

events = EventAccumulator(sys.argv[1]).Reload()
assert [(event.step, event.value) for event in events.Scalars("ramp")] == [(1, 1.0), (3, 2.0), (5, 3.0)]
assert [event.value for event in events.Scalars("val_count")] == [2.0, 2.0]
last = events.Images("picture")[-1]
picture = Image.open(io.BytesIO(last.encoded_image_string))
assert (last.step, last.width, last.height, picture.getpixel((2, 0))) == (5, 3, 1, (255, 255, 255))
content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
assert metadata.parse_session_start_info_plugin_data(content).hparams["noise"].number_value == 0.5
