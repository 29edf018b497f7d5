"""A loop of its own under accelerate."""

import tiny
import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = tiny.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = torch.utils.data.DataLoader(tiny.texts(), batch_size=4, shuffle=True)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
for batch in batches:
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(accelerator.gather(loss.detach()).mean().item())
tiny.save(accelerator.unwrap_model(model), len(batches))
accelerator.end_training()
