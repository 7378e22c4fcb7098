"""Train the built-in CNN on Fashion-MNIST with two workers: python fashion_mnist.py [FOLDER]

FOLDER holds the four idx files, gzipped or not. By default it is that of Debian's dataset-fashion-mnist.
The data is by Xiao, Rasul and Vollgraf (Zalando Research, 2017).
"""

import sys

import lambdaml

folder = sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"
result = lambdaml.train(
    folder,
    test=folder,  # of the two sets in it, this takes t10k
    model="cnn",
    algorithm="model-avg",
    workers=2,
    local_steps=50,
    optimizer="adam",
    lr=0.002,
    lr_decay=0.6,
    batch_size=64,
    epochs=4,
    out="fashion.safetensors",
)
test = result.metrics["test"]
print(f"{test['accuracy']:.2%} on {test['rows']:,} test images, after {result.seconds:.0f} s")
