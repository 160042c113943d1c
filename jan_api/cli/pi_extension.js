// Loaded by `jan-api launch pi`. It adds the gateway for this run, and leaves pi's models.json alone.
export default (pi) => pi.registerProvider("jan-api", JSON.parse(process.env.JAN_API_PI_PROVIDER));
