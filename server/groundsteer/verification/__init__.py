"""The scoring stage that claims, fields, premises and abstention share."""
