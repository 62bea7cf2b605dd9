job: train
config:
  name: fluff
  process:
    - type: slider
      network: {type: lierla, linear: 6, linear_alpha: 3}
      train: {steps: 300, lr: 1.0e-4, max_denoising_steps: 30}
      model: {name_or_path: stabilityai/stable-diffusion-xl-base-1.0, is_xl: true}
      sample:
        prompts: ["a fox --m -2", "a fox --m 2", "a cat --m 2"]
      slider:
        resolutions: [[768, 768]]
        targets:
          - {target_class: an animal, positive: a fluffy animal, negative: a sleek animal}
