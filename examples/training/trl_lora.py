"""Fine-tunes a chat model with TRL and LoRA to recite Python's manual. One line differs from a script without jg.

pip install ".[trl]"
python examples/training/trl_lora.py    # downloads 270 MB; a CPU will do
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import justgoal_kernels as jg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="build/adapters", help="where the adapters are saved")
options = parser.parse_args()

gpu = torch.cuda.is_available()
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if gpu else torch.float32)
report = jg.patch(model)

rows = [
    {
        "prompt": [{"role": "user", "content": f"What does Python's manual say about {name}?"}],
        "completion": [{"role": "assistant", "content": max(text.split("\n\n")[:3], key=len)[:300]}],
    }
    for name, text in topics.items()
]
arguments = SFTConfig(
    options.out,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=5e-4,
    bf16=gpu,
    logging_steps=5,
    save_strategy="no",
)
trainer = SFTTrainer(
    model,
    arguments,
    train_dataset=Dataset.from_list(rows[8:]),
    eval_dataset=Dataset.from_list(rows[:8]),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(report)
print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
trainer.save_model()
