"""Starting and finishing a job: arguments, roll call, devices, barriers and the ways out."""
