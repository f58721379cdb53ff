apiVersion: v2
name: groundsteer
description: An OpenAI-compatible server that makes vision-language models hallucinate less
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.27.0-0"
