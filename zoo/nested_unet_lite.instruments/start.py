"""Saves the model that recipe.yaml starts from: untrained, but for the first level's ResNet."""

import surgseg

model = surgseg.create_model("nested_unet_lite", norm="batch")
encoder, *_ = model.get_encoders()
trained = surgseg.create_model("runs/deeplabv3plus.instruments-first").net.encoder.model.state_dict()
encoder.load_state_dict({name: trained[name] for name in encoder.state_dict()})
model.save_pretrained("runs/nested_unet_lite.instruments-start", overwrite=True)
