"""What earlier releases did differently. Stored work goes on as the release that began it would.

Former presets and defaults are beside this file, in former.yaml.
"""

# Checkpoints, weights files and embedding folders carry it. Release 0.N.0 wrote version N.
FORMAT_VERSION = 4


class Behaviour:
    """Of work that began in this format version. For new work, all of these hold."""

    def __init__(self, version: int = FORMAT_VERSION) -> None:
        self.version = version

        # Dropout follows the sample, and not torch's generator.
        self.keys_dropout = version >= 2
        # Layer decay goes by a backbone's blocks, and not by its stages.
        self.decays_by_block = version >= 2
        # After a frozen start, the backbone's rate has a warm-up of its own.
        self.warms_up_after_freeze = version >= 2
        # A method that has a follower and no momentum is refused.
        self.checks_followers = version >= 2

        # Attention's dropout, noise, and the draws of a user's heads follow the sample too.
        self.keys_all_draws = version >= 3
        # A backbone keeps the layers that came in eval mode, has its own checkpointing taken
        # over, and is checked for patches that overlap.
        self.inspects_backbone = version >= 3
        # Pixels, samples and labels follow what the files say of themselves.
        self.trusts_files = version >= 3
        # An embedding folder's digest of its data covers the labels.
        self.digests_labels = version >= 3

        # Scenes and volumes are cut into tiles and slices, which share one range of values.
        self.cuts_volumes = version >= 4
