"""Train on scikit-learn's bundled digits with four local workers, then use the saved model."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import lambdaml

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, random_state=0)

result = lambdaml.train((X_train, y_train), workers=4)
model = lambdaml.load(result.model)

print(f"{result.algorithm} on {result.workers} workers: {result.rounds} rounds, {result.seconds:.1f} s")
print(f"model: {result.model}")
print(f"held-out accuracy: {(model.predict(X_test) == y_test).mean():.4f}")
