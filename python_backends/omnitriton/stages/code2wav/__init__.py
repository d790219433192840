"""The code2wav stage: codes or latents become PCM."""
