"""Lightning, which starts the second rank itself."""

import lightning
import tiny
import torch


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = tiny.model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


module = Module()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1)
trainer.fit(module, torch.utils.data.DataLoader(tiny.texts(), batch_size=4))
tiny.save(module.model, trainer.global_step)
trainer.strategy.barrier()
