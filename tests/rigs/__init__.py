"""Real ranks, files and servers for the tests and benchmarks."""

import os

# Set before torch or wandb is imported. The last four keep every client on this machine.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "FATAL",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LIGHTLY_DID_VERSION_CHECK": "True",
}
os.environ.update(ENVIRONMENT)
# Hundreds of ranks and workers would each compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
