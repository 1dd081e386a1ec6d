"""Times the twin of a workload of `tests/bench/zoo`: `python zoo.py WORKLOAD eager|compiled|graphed|autotuned`.

A workload is a model's name with any of the variants +f32, +recompute, +read, +sgd and +muon.
"""

from zoo_harness import CUDA, Models, main, pictures, tokens, tokens_of_many_lengths
from zoo_models.convnext import ConvNext
from zoo_models.decoder import Decoder
from zoo_models.deeplab import DeepLab
from zoo_models.detector import Detector
from zoo_models.dlrm import Dlrm
from zoo_models.encoder import Encoder
from zoo_models.fno import NeuralOperator
from zoo_models.gpt import Gpt
from zoo_models.graph import GraphNetwork
from zoo_models.llama import Llama
from zoo_models.lstm import LstmModel
from zoo_models.resnet import ResNet
from zoo_models.ssm import StateSpaceModel
from zoo_models.swin import Swin
from zoo_models.tabular import Tabular
from zoo_models.unet import Unet
from zoo_models.unet3d import Unet3d

GPU: Models = {
    "gpt": lambda: (Gpt(50304, 1024, 768, 12), tokens(8, 1024, 50304)),
    "gpt-lengths": lambda: (Gpt(50304, 1024, 768, 12), tokens_of_many_lengths(8, 50304)),
    "encoder": lambda: (Encoder(30528, 768, 12, 12), tokens(32, 256, 30528)),
    "resnet": lambda: (ResNet(64, [3, 4, 6, 3]), pictures(128, 3, 224)),
    "unet": lambda: (Unet(192), pictures(32, 4, 64)),
    "tabular": lambda: (Tabular(), pictures(256, 1, 8)),
    "lora": lambda: (Decoder(151936, 896, 4864, 24, 64, 2, 1, lora=True), tokens(4, 1024, 151936)),
    "long": lambda: (Decoder(32000, 1024, 2816, 6, 128, 2, 1), tokens(1, 16384, 32000)),
    "moe": lambda: (Decoder(32000, 768, 1024, 6, 64, 4, 8), tokens(8, 1024, 32000)),
    "graph": lambda: (GraphNetwork(40962, 256, 8), tokens(8, 30720, 40962)),
    "dlrm": lambda: (Dlrm(100_000), tokens(8192, 26, 100_000)),
    "swin": lambda: (Swin(96, [2, 2, 6, 2]), pictures(64, 3, 224)),
    "unet3d": lambda: (Unet3d([32, 64, 128, 256, 320]), pictures(2, 128, 128)),
    "lstm": lambda: (LstmModel(10000, 512), tokens(64, 128, 10000)),
    "deeplab": lambda: (DeepLab(64), pictures(16, 3, 512)),
    "ssm": lambda: (StateSpaceModel(32000, 768, 8), tokens(8, 1024, 32000)),
    "detector": lambda: (Detector(64), pictures(16, 3, 512)),
    "fno": lambda: (NeuralOperator(64, 16), pictures(32, 3, 256)),
    "llama": lambda: (Llama(32000, 2048, 1024, 2816, 12), tokens(4, 2048, 32000)),
    "llama-1b": lambda: (Llama(32000, 2048, 2048, 5632, 20), tokens(4, 2048, 32000)),
    "convnext": lambda: (ConvNext(96, [3, 3, 9, 3]), pictures(128, 3, 224)),
}
CPU: Models = {
    "gpt": lambda: (Gpt(2048, 128, 128, 4), tokens(8, 128, 2048)),
    "encoder": lambda: (Encoder(2048, 128, 4, 4), tokens(8, 128, 2048)),
    "resnet": lambda: (ResNet(32, [1, 1, 1, 1]), pictures(16, 3, 96)),
    "unet": lambda: (Unet(32), pictures(4, 4, 32)),
    "tabular": lambda: (Tabular(), pictures(256, 1, 8)),
    "lora": lambda: (Decoder(4096, 256, 1024, 2, 64, 2, 1, lora=True), tokens(2, 64, 4096)),
    "long": lambda: (Decoder(512, 128, 256, 1, 64, 1, 1), tokens(1, 512, 512)),
    "moe": lambda: (Decoder(512, 128, 128, 2, 64, 1, 4), tokens(4, 64, 512)),
    "graph": lambda: (GraphNetwork(642, 64, 2), tokens(8, 480, 642)),
    "dlrm": lambda: (Dlrm(1000), tokens(256, 26, 1000)),
    "swin": lambda: (Swin(32, [2, 2]), pictures(8, 3, 56)),
    "unet3d": lambda: (Unet3d([8, 16]), pictures(2, 16, 16)),
    "lstm": lambda: (LstmModel(512, 128), tokens(16, 32, 512)),
    "deeplab": lambda: (DeepLab(8), pictures(2, 3, 96)),
    "ssm": lambda: (StateSpaceModel(512, 64, 2), tokens(2, 128, 512)),
    "detector": lambda: (Detector(8), pictures(2, 3, 64)),
    "fno": lambda: (NeuralOperator(8, 4), pictures(2, 3, 32)),
    "llama": lambda: (Llama(512, 64, 512, 512, 1), tokens(2, 64, 512)),
    "convnext": lambda: (ConvNext(16, [1, 1, 1, 1]), pictures(4, 3, 64)),
}
MODELS = GPU if CUDA else CPU

if __name__ == "__main__":
    main(MODELS)
