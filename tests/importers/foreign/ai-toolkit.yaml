job: extension
config:
  name: fox
  process:
    - type: sd_trainer
      trigger_word: f0x
      network: {type: lora, linear: 32, linear_alpha: 8}
      datasets:
        - folder_path: /elsewhere/[name]
          control_path: /elsewhere/before
          resolution: [512, 1024]
          caption_dropout_rate: 0.05
      train:
        steps: 1200
        lr: 2e-4
        optimizer: adamw8bit
        ema_config: {use_ema: true, ema_decay: 0.99}
        diff_output_preservation: true
        diff_output_preservation_class: animal
      model:
        name_or_path: Qwen/Qwen-Image-Edit
        arch: qwen_image_edit
        quantize: true
      sample:
        seed: 7
        prompts: ["make it [trigger]"]
