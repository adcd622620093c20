import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from keepstep import Best, Last
from keepstep.torch import Run

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
loader = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

state = dict(model=model, optimizer=optimizer)
with Run("runs/classifier", state, keep=[Last(2), Best("accuracy", "max")]) as run:
    for epoch in run.epochs(30):  # kill it at any time, and start it again
        model.train()
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(images[:300]).argmax(1) == labels[:300]).float().mean()
        print(f"epoch {epoch}: accuracy {accuracy:.3f}")
        run.save(metrics={"accuracy": accuracy})
