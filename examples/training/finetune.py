"""Fine-tunes a Hugging Face model on Python's manual with the Trainer. Two lines differ from a script without jg.

pip install ".[hf]"
python examples/training/finetune.py    # downloads 270 MB; a CPU will do
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import justgoal_kernels as jg

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="build/finetuned", help="where the model is saved")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
print(jg.patch(model))
optimizer = jg.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0)

paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n") if len(part) > 200)
rows = [{"input_ids": ids} for ids in tokenizer(list(paragraphs), truncation=True, max_length=64)["input_ids"]]
arguments = TrainingArguments(
    options.out,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    bf16=torch.cuda.is_available(),
    logging_steps=5,
    save_strategy="no",
)
trainer = Trainer(
    model,
    arguments,
    DataCollatorWithFlattening(),  # packs a batch into one row, with position_ids that mark its documents
    train_dataset=rows[16:],
    eval_dataset=rows[:16],
    processing_class=tokenizer,
    optimizers=(optimizer, None),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
trainer.save_model()
