"""What the server that forks the ranks does once, and each launch would otherwise do again."""

import gc
import importlib

from PIL import Image

from dist_ssl.config.loading import load_config
from dist_ssl.config.methods import BUILT_IN
from dist_ssl.runs.reporting.curves import TEMPLATES

_LATE_IMPORTS = (
    *("dist_ssl.cli", "dist_ssl.job.launch", "dist_ssl.evaluation.embed"),
    *("timm", "pytest", "s3fs", "hypothesis.strategies", "torch._dynamo.testing"),
    *("numpy.ma", "numpy.ctypeslib"),
    *("torch._inductor.compile_fx", "torch.utils._sympy.functions", "tests.rigs.plugins"),
)
for module in _LATE_IMPORTS:
    importlib.import_module(module)
for method in BUILT_IN:
    importlib.import_module(f"dist_ssl.methods.{method}")
load_config("demo")
for template in TEMPLATES.list_templates(extensions=["html"]):
    TEMPLATES.get_template(template)
Image.preinit()
# Else the collector would touch, and so copy, the pages that all ranks share.
gc.freeze()
