<?xml version="1.0" encoding="UTF-8"?>
<qgis version="3.22" styleCategories="Symbology">
  <pipe>
{% if ramp %}
    <rasterrenderer type="singlebandpseudocolor" band="{{ band }}" opacity="1" classificationMin="{{ ramp.low }}" classificationMax="{{ ramp.high }}">
      <rastershader>
        <colorrampshader colorRampType="INTERPOLATED" clip="0" minimumValue="{{ ramp.low }}" maximumValue="{{ ramp.high }}">
{% for value, colour in ramp.stops %}
          <item value="{{ value }}" color="{{ colour }}" alpha="255" label="{{ value | shown("g") }}"/>
{% endfor %}
        </colorrampshader>
      </rastershader>
    </rasterrenderer>
{% else %}
    <rasterrenderer type="paletted" band="{{ band }}" opacity="1">
      <colorPalette>
{% for value, colour, label in classes %}
        <paletteEntry value="{{ value }}" color="{{ colour }}" alpha="255" label="{{ label }}"/>
{% endfor %}
      </colorPalette>
    </rasterrenderer>
{% endif %}
  </pipe>
</qgis>
