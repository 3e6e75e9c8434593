"""The team's own code: a pretrained encoder that scores a query against a passage."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"


def ranker():
    return AutoModelForSequenceClassification.from_pretrained(NAME)


def encode(queries, passages):
    return AutoTokenizer.from_pretrained(NAME)(queries, passages, padding=True, return_tensors="pt")
