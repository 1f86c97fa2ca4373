from torch import nn
from torchvision.models.resnet import BasicBlock, conv1x1, conv3x3


class ResNet8(nn.Sequential):
    """A stem of stride 2 and three residual blocks; 64 features."""

    def __init__(self) -> None:
        layers = [conv3x3(3, 16, 2), nn.BatchNorm2d(16), nn.ReLU(), BasicBlock(16, 16)]
        for width in (16, 32):
            shortcut = nn.Sequential(conv1x1(width, 2 * width, 2), nn.BatchNorm2d(2 * width))
            layers.append(BasicBlock(width, 2 * width, 2, shortcut))
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
