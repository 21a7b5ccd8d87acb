"""PaddleClas's Engine under watch. From a checkout of PaddleClas: PYTHONPATH=. python with_paddleclas.py CONFIG.yaml

With no code at all: nanwatch run tools/train.py -c CONFIG.yaml
"""

import sys

from ppcls.engine.engine import Engine
from ppcls.utils.config import get_config

from nanwatch.integrations.paddleclas import NanWatchCallback

config = get_config(sys.argv[1], overrides=sys.argv[2:])
config.profiler_options = None
engine = Engine(config, mode="train")
NanWatchCallback().install(engine)
engine.train()
