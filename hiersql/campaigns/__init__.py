"""Campaigns: mailings that hiersql assigns or that are loaded from logs, and their clicks."""
